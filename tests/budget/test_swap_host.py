"""The host's side of swapping: its limits, and forks."""

import contextlib
import gc
import os
import pickle
import re
import resource
from pathlib import Path

import emulated
import pytest
import swap_tiers
import torch
from test_swap_saved import BYTES, chain
from test_swap_training import ADAM, assert_same, everything, whole_update
from torch import nn

from stepkit.swap import BudgetError, Pool, _host_memory, _swapping
from stepkit.torch import SwapScheduler

MIB = 1 << 20


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes files that stand for /proc and for the control groups."""
    monkeypatch.setattr(_host_memory, "_PROC", tmp_path / "proc")

    def write(groups, mounts, files):
        lines = [f"30 2 0:9 {root} {tmp_path}/{place} rw shared:4 - {rest}" for root, place, rest in mounts]
        files = {"proc/self/cgroup": groups, "proc/self/mountinfo": "\n".join(lines), **files}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


V2 = [("/", "cg", "cgroup2 cgroup2 rw")]
LAYOUTS = {
    "a container": ("0::/", V2, {"cg/memory.max": 100 * MIB}),
    "slurm": (
        "0::/slurm/job_7/step_0",
        V2,
        {
            "cg/slurm/job_7/step_0/memory.max": "max",
            "cg/slurm/job_7/memory.max": 100 * MIB,
            "cg/slurm/memory.max": 900 * MIB,
        },
    ),
    "systemd's MemoryHigh": ("0::/a\\x2db.scope", V2, {"cg/a\\x2db.scope/memory.high": 100 * MIB}),
    "version 1 beside 2": (
        "5:cpu:/other\n4:blkio,memory:/job:7\n0::/job:7",
        [*V2, ("/", "cpu", "cgroup cgroup rw,cpu"), ("/", "m\\040m", "cgroup cgroup rw,blkio,memory")],
        {"m m/job:7/memory.limit_in_bytes": 100 * MIB, "m m/memory.limit_in_bytes": 2**63 - 4096},
    ),
    "a container that is shown its own part": (
        "4:memory:/docker/abc/job",
        [("/docker/abc", "cg", "cgroup cgroup rw,memory")],
        {"cg/job/memory.limit_in_bytes": 100 * MIB, "cg/memory.limit_in_bytes": 900 * MIB},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_share_is_of_the_process_s_own_limit(system, layout):
    system(*LAYOUTS[layout])
    with Pool("80%") as pool:
        pass
    assert pool.report().budget == 80 * MIB


def test_the_room_to_pin_leaves_a_margin_and_counts_the_cache_as_free(system):
    stat = f"anon 5\nactive_file {4 * MIB}\ninactive_file {6 * MIB}"
    system("0::/", V2, {"cg/memory.max": 100 * MIB, "cg/memory.current": 60 * MIB, "cg/memory.stat": stat})
    assert _host_memory.host_room() == 45 * MIB
    system("0::/", V2, {"proc/meminfo": "MemFree: 5 kB\nMemAvailable:   1000 kB"})
    assert _host_memory.host_room() == 0


@pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda, managed only", marks=pytest.mark.cuda)], indirect=True
)
class TestHostBudget:
    @pytest.fixture
    def held(self, tier, tmp_path):
        """What the host really holds, asked of the system."""
        gc.collect()
        before = emulated.limit_pinning(-1) if tier.emulated else 0

        def measure(scheduler):
            if tier.emulated:
                return emulated.limit_pinning(-1) - before
            if tier.name == "cuda":
                return scheduler.report().host_bytes
            maps = re.findall(rf"^(\w+)-(\w+) .* {tmp_path}/", Path("/proc/self/maps").read_text(), re.M)
            return max(sum(int(b, 16) - int(a, 16) for a, b in maps), sum(swap_tiers.spill_files(tmp_path)))

        return measure

    def test_a_share_is_of_the_host(self, tier, system):
        system("0::/", V2, {"cg/memory.max": 4 * BYTES})
        x = nn.Parameter(torch.ones(BYTES // 4, device=tier.device))
        with pytest.raises(BudgetError, match=r"host_budget holds only 128\.0 KiB"):  # noqa: SIM117
            with tier.scheduler(3 * BYTES, host_budget="50%"):
                chain(x)

    def test_layers_that_fill_no_huge_page(self, tier, held, tmp_path):
        model = nn.Sequential(*(nn.Linear(768, 768, bias=False) for _ in range(24))).to(tier.device)
        scheduler = tier.scheduler("5MiB", model, host_budget="55MiB", spill_dir=tmp_path)
        for _ in range(3):
            with scheduler, torch.no_grad():
                model(torch.ones(768, device=tier.device))
            assert 45 * MIB < held(scheduler) == scheduler.report().host_bytes <= 55 * MIB

    def test_activations_and_state_of_other_sizes_take_turns_in_it(self, tier, held, tmp_path):
        model, x = nn.ParameterList(), nn.Parameter(torch.ones(BYTES // 4, device=tier.device))
        scheduler = tier.scheduler(3 * BYTES, model, host_budget=12 * BYTES, spill_dir=tmp_path)
        for count in (2, 0, 3, 0, 40, 1):
            if count:
                sizes = [count * BYTES // 4 if count < 9 else 3000] * (10 // count if count < 9 else 56)
                model.extend(torch.full((size,), 1.0 * i, device=tier.device) for i, size in enumerate(sizes))
            with scheduler:
                chain(x, 1 if count else 13).sum().backward()
            assert 5 * BYTES < scheduler.report().host_bytes <= 12 * BYTES
            assert tier.name == "cpu" or held(scheduler) <= 12 * BYTES
            assert [p.mean().item() for p in model] == list(range(len(model)))
            model.__init__()


@pytest.mark.emulator
@pytest.mark.cuda
@pytest.mark.parametrize("tier", ["cuda, managed only"], indirect=True)
def test_by_default_pinning_stops_short_of_the_host_s_limit(tier, monkeypatch):
    gc.collect()
    most = emulated.limit_pinning(-1) + 4 * BYTES
    monkeypatch.setattr(_swapping, "host_room", lambda: most - emulated.limit_pinning(-1))
    x = nn.Parameter(torch.ones(BYTES // 4))
    with (
        pytest.raises(BudgetError, match=r"close to its memory limit with 256\.0 KiB"),
        tier.scheduler(3 * BYTES),
    ):
        chain(x)
    with tier.scheduler(3 * BYTES, host_budget=5 * BYTES):
        chain(x)


@contextlib.contextmanager
def forked(work):
    """The child does its work once the parent has left the block. Gives a list, which then has the result."""
    (wait, go), (receive, send), results = os.pipe(), os.pipe(), []
    if (child := os.fork()) == 0:
        try:
            os.close(go)
            os.read(wait, 1)
            with open(send, "wb") as pipe:
                pickle.dump(work(), pipe)
        finally:
            os._exit(0)
    os.close(send), os.close(wait)
    try:
        yield results
    finally:
        os.close(go)
        with open(receive, "rb") as pipe:
            data = pipe.read()
        assert os.waitpid(child, 0)[1] == 0
    results.append(pickle.loads(data))


def trained(steps, spill_dir=None):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))
    optimizer = ADAM(model.parameters())
    block = (
        SwapScheduler("1MiB", model, optimizer, spill_dir=spill_dir)
        if spill_dir
        else contextlib.nullcontext()
    )

    def train(count):
        for _ in range(count):
            whole_update(lambda x: model(x).sum(), torch.ones(256), optimizer, block)

    train(steps)
    return model, optimizer, block, train


@pytest.mark.subprocess
@pytest.mark.parametrize(
    "meanwhile", ["close", "close with a view kept", "drop everything", "train", "write"]
)
def test_a_forked_child_saves_the_model_as_it_was_at_the_fork(tmp_path, meanwhile):
    model, optimizer, scheduler, train = trained(2, tmp_path)
    with forked(lambda: [tensor.numpy() for tensor in everything(model, optimizer)]) as results:
        _kept = model[0].weight.detach() if "view" in meanwhile else None
        if meanwhile.startswith("close"):
            scheduler.close()
        elif meanwhile == "train":
            train(2)
            assert_same(everything(model, optimizer), everything(*trained(4)[:2]))
        elif meanwhile == "write":
            model.load_state_dict({name: 0 * value for name, value in model.state_dict().items()})
        else:
            model = optimizer = scheduler = train = None
        gc.collect()
    assert_same(list(map(torch.from_numpy, results[0])), everything(*trained(2)[:2]))


@contextlib.contextmanager
def private_mappings_refused():
    """As under strict overcommit. That leaves room for one more of Python's arenas."""
    used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + 3 * MIB // 2, before[1]))
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_DATA, before)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.mark.subprocess
def test_a_child_gets_its_own_file_if_copy_on_write_is_refused(tmp_path):
    model, optimizer, _scheduler, train = trained(2, tmp_path)

    def read_and_zero():
        lift_limit()
        found = [tensor.numpy().copy() for tensor in everything(model, optimizer)]
        for parameter in model.parameters():
            parameter.detach().numpy().fill(0)
        return found

    with private_mappings_refused() as lift_limit, forked(read_and_zero) as results:
        lift_limit()
        assert set(re.findall(rf" (rw-.) .* {tmp_path}/", Path("/proc/self/maps").read_text())) == {"rw-s"}
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.neg_()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.neg_()
    assert_same(list(map(torch.from_numpy, results[0])), everything(*trained(2)[:2]))
    train(1)
    assert_same(everything(model, optimizer), everything(*trained(3)[:2]))


@pytest.mark.subprocess
def test_a_child_s_writes_stay_its_own_and_the_parent_goes_back_to_a_file(tmp_path):
    model, optimizer, scheduler, train = trained(2, tmp_path)

    def mappings():
        return set(re.findall(rf" (rw-.) .* {tmp_path}/", Path("/proc/self/maps").read_text()))

    for _ in range(2):
        with forked(lambda: [p.detach().numpy().fill(0) for p in model.parameters()]):
            pass
        assert mappings() == {"rw-p"}
        with pytest.raises(OSError, match="spill file"), swap_tiers.disk_full_after(4 * MIB):
            train(1)
        train(1)
        assert mappings() == {"rw-s"}
    assert sum(swap_tiers.spill_files(tmp_path)) <= scheduler.report().host_bytes + 2 * MIB
    assert_same(everything(model, optimizer), everything(*trained(4)[:2]))
