"""Each process that a script starts under `stepkit run` gets the budget, and one report covers them all."""

import re
import socket

import pytest
from script_runs import as_plain, python, weights, write

pytestmark = pytest.mark.subprocess

RANK = """
    def train(rank, store=None):
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        torch.manual_seed(0)
        model = nn.Sequential(stack().requires_grad_(False), nn.Linear(256, 8), nn.Linear(8, 256))
        model.extend(stack().requires_grad_(False) for _ in range(2))
        wrapped = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        optimizer = torch.optim.Adam(model[1:3].parameters())
        for step in range(3):
            wrapped(torch.full((4, 256), rank + step / 2)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        show(model)
        torch.distributed.destroy_process_group()
"""
STARTS = (
    RANK
    + """
    if __name__ == "__main__":
        if sys.argv[1] == "fork":
            stack()(torch.ones(256)), (first := stack())(torch.ones(256))
        store = f"file://{os.getcwd()}/store{os.getpid()}"
        torch.multiprocessing.start_processes(train, (store,), nprocs=2, start_method=sys.argv[1])
"""
)
LAUNCHED = RANK + '\n    train(int(os.environ["RANK"]))'


def ranks_in(done):
    return re.findall(r"  rank (\d): 3 steps", done.stdout)


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
@pytest.mark.slow(but="[fork]")
def test_frozen_weights_move_under_ddp_in_each_started_process(tmp_path, method):
    write(tmp_path, STARTS)
    done = as_plain(tmp_path, "3MiB", "train.py", method, options=["-o", "report"])
    assert (ranks_in(done), done.stdout.count("stepkit:")) == (["0", "1"], 1)
    assert "rank 1: 3 steps" in (tmp_path / "report/memory.html").read_text()
    assert (tmp_path / "report/memory_trace.rank1.json").exists()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_a_launcher_s_ranks_get_the_budget(tmp_path, launcher):
    write(tmp_path, LAUNCHED)
    plain = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}", "train.py"]
    ours = {
        "torchrun": ["torchrun", *plain[2:]],
        "accelerate": [
            *["accelerate", "launch", "--multi_gpu", "--num_processes", "2", "--main_process_port"],
            *(free_port(), "train.py"),
        ],
    }
    assert ranks_in(as_plain(tmp_path, "3MiB", *ours[launcher], plain=plain)) == ["0", "1"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_s_ranks_get_the_budget(tmp_path, strategy):
    write(
        tmp_path,
        """
        import atexit, lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.first = nn.Linear(256, 256)
                self.frozen = nn.Sequential(stack(), stack(), stack(), stack()).requires_grad_(False)

            def setup(self, stage):
                atexit.register(torch.distributed.destroy_process_group)  # as in line_fits.py

            def training_step(self, batch):
                return self.frozen(self.first(batch)).square().mean()

            def configure_optimizers(self):
                return torch.optim.Adam(self.first.parameters())

            def on_train_end(self):
                show(self.first)

        if __name__ == "__main__":
            trainer = lightning.Trainer(
                max_epochs=1, accelerator="cpu", devices=2, strategy=sys.argv[1], logger=False,
                enable_progress_bar=False, enable_checkpointing=False,
            )
            trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(6, 400, 256).numpy()))
        """,
    )
    # Spawning puts the weights in shared memory, where they stay.
    budget = "5MiB" if strategy == "ddp" else "15MiB"
    assert ranks_in(as_plain(tmp_path, budget, "train.py", strategy)) == ["0", "1"]


def test_data_loaders_workers_are_left_alone_and_what_cannot_be_followed_is_said_at_once(tmp_path):
    write(
        tmp_path,
        """
        import subprocess, threading

        class Encoded(torch.utils.data.Dataset):
            def __len__(self):
                return 1

            def __getitem__(self, index):
                return stack()(torch.ones(4096, 256)).detach()[:4].clone()

        if __name__ == "__main__":
            model = stack()
            for method in ("fork", "spawn"):
                loader = torch.utils.data.DataLoader(Encoded(), num_workers=1, multiprocessing_context=method)
                for batch in loader:
                    model(batch).sum().backward()
            (thread := threading.Thread(target=model, args=(batch,))).start()
            thread.join()
            subprocess.run([sys.executable, "-I", os.devnull], check=True)
            print("the script goes on", file=sys.stderr)
        """,
    )
    done = python(tmp_path, "-m", "stepkit", "run", "--budget", "3MiB", "train.py")
    assert (done.returncode, "stepkit: 2 steps. " in done.stdout) == (0, True), done.stderr
    assert re.search("outside the thread.*starts Python with -I.*the script goes on", done.stderr, re.S)


WORKER_IN_A_STEP = """
    import contextlib

    class Augmented(torch.utils.data.Dataset):
        # A worker is a fork of the step, and does here whatever a step would take note of.
        def __len__(self):
            return 2

        def __getitem__(self, index):
            x = (torch.ones(1024, 256) * index).tanh() @ torch.eye(256)
            with torch.no_grad():
                x += model(x)
            optimizer = torch.optim.SGD((own := nn.Linear(256, 1024)).parameters(), 1e-3)
            own(x).square().mean().backward()
            optimizer.step()
            return torch.compile(torch.sin, backend="aot_eager")(own(x)[:, :256].detach())

    model, block = stack(), contextlib.nullcontext()
    if sys.argv[1:]:
        from stepkit.torch import MemoryBudget

        block = MemoryBudget(sys.argv[1], model)
    for epoch in range(3):
        with block:
            loss = model(torch.ones(1024, 256)).sum()
            for batch in torch.utils.data.DataLoader(Augmented(), None, num_workers=1):
                loss += model(batch).sum()
            loss.backward()
        torch.optim.SGD(model.parameters(), 1e-6).step()
    show(model)
"""


@pytest.mark.parametrize("way", ["stepkit run", "MemoryBudget"])
@pytest.mark.slow(but="MemoryBudget")
def test_a_worker_that_is_forked_inside_a_step_computes_as_it_would_plainly(tmp_path, way):
    write(tmp_path, WORKER_IN_A_STEP)
    if way == "stepkit run":
        as_plain(tmp_path, "12MiB", "train.py")
    else:
        assert weights(python(tmp_path, "train.py", "12MiB")) == weights(python(tmp_path, "train.py")) != []


def test_a_child_sees_its_own_environment_and_its_overrun_fails_the_job(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys\nsys.is_customised = True")
    (tmp_path / "statistics.py").write_text("OWN = True")
    (tmp_path / "look.py").write_text(
        "import os, statistics, sys\n"
        "print(sys.path, sorted(os.environ.items()), statistics.OWN, getattr(sys, 'is_customised', None))"
    )
    (tmp_path / "start.py").write_text(
        "import os, subprocess, sys\n"
        "subprocess.run([sys.executable, 'look.py'])\n"
        "path = 'site:' + os.environ['PYTHONPATH']\n"
        "subprocess.run([sys.executable, 'look.py'], env={'PYTHONPATH': path})\n"
        "for name in sys.argv[1:]: os.system(f'{sys.executable} {name}')"
    )
    (tmp_path / "job").mkdir()
    write(tmp_path / "job", "stack()(torch.ones(256))\ntorch.ones(4 << 20)")
    plain = python(tmp_path, "start.py")
    ours = python(tmp_path, "-m", "stepkit", "run", "--budget", "8MiB", "start.py", "job/train.py")
    assert plain.stdout.count("True") >= 3
    assert ours.stdout.partition("\nstepkit: 1 step")[0] == plain.stdout
    assert (ours.returncode, "the last step did not fit" in ours.stderr) == (1, True), ours.stderr


STARTERS = {
    "a shell that extends the path": "os.system(f'PYTHONPATH=lib:$PYTHONPATH {sys.executable} middle.py')",
    "a changed path": "os.environ['PYTHONPATH'] += ':lib'\nos.system(f'{sys.executable} middle.py')",
    "posix_spawn": "os.waitpid(os.posix_spawn(sys.executable, command, environment), 0)",
    "a script that replaces itself": "os.execve(sys.executable, command, environment)",
}


@pytest.mark.slow(but="[a script that replaces itself]")
@pytest.mark.parametrize("name", STARTERS)
def test_a_grandchild_has_the_user_s_path_and_the_budget(tmp_path, monkeypatch, name):
    for folder in ("lib", "temporary"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    (tmp_path / "lib/own_library.py").touch()
    (tmp_path / "start.py").write_text(
        "import os, sys\n"
        "command = [sys.executable, 'middle.py']\n"
        "environment = os.environ | {'PYTHONPATH': 'lib:' + os.environ['PYTHONPATH']}\n" + STARTERS[name]
    )
    (tmp_path / "middle.py").write_text(
        "import subprocess, sys\nsubprocess.run([sys.executable, 'train.py'])"
    )
    write(tmp_path, "import own_library\nstack()(torch.ones(256)).sum().backward()")
    done = python(tmp_path, "-m", "stepkit", "run", "--budget", "8MiB", "start.py")
    assert (done.returncode, "stepkit: 1 step. " in done.stdout) == (0, True), done.stderr
    assert not list(tmp_path.glob("temporary/stepkit*"))
