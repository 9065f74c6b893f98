"""`stepkit profile`, on scripts that know nothing of stepkit."""

import csv
import json
import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.subprocess

PRELUDE = """
import os, signal, sys, time
os.environ["SET_BEFORE_TORCH"] = str("torch" not in sys.modules)
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
    def forward(self, x):
        return self.head(self.body(x))

def train(model, optimizer, steps, micro_batches=1):
    for _ in range(steps):
        for _ in range(micro_batches):
            nn.MSELoss()(model(torch.ones(2, 4)), torch.ones(2, 1)).backward()
        optimizer.step()

def main(steps=4, micro_batches=1):
    model = Net()
    train(model, torch.optim.AdamW(model.parameters()), steps, micro_batches)
"""


@pytest.fixture
def profile(tmp_path):
    def run(code, *options, arguments=(), launcher=(sys.executable,)):
        (tmp_path / "train.py").write_text(PRELUDE + code)
        command = [*launcher, "-m", "stepkit", "profile", "-o", "out/new", *options, "train.py", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        done.calls = {}
        for path in (tmp_path / "out/new").glob("*.csv"):
            with path.open() as file:
                done.calls[path.name] = {row["name"]: int(row["calls"]) for row in csv.DictReader(file)}
        done.own = done.calls.get("profile.csv")
        return done

    return run


def test_it_finds_the_model_and_keeps_the_script_s_world(profile, tmp_path):
    (tmp_path / "sibling.py").write_text("")
    code = (
        "import sibling; os.chdir('/'); main(4, 2); print(__name__, sys.argv, os.environ['SET_BEFORE_TORCH'])"
    )
    done = profile(code, arguments=["--steps", "9", "-o", "--", "-h"])
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("__main__ ['train.py', '--steps', '9', '-o', '--', '-h'] True\n")
    assert (done.own["(step)/optimizer"], done.own["(step)/backward/Net/body"]) == (3, 6)
    assert ["head", "Linear", "2x4", "5", "2"] in [line.split()[:5] for line in done.stdout.splitlines()]
    assert sorted(os.listdir(tmp_path / "out/new")) == ["profile.csv", "profile.html", "trace.json"]
    assert json.loads((tmp_path / "out/new/trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("sys.exit(7)", 7, ""),
        ("sys.exit('no data')", 1, "no data\n"),
        ("raise OSError('bad batch')", 1, "OSError: bad batch\n"),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -signal.SIGINT, "KeyboardInterrupt\n"),
    ],
)
@pytest.mark.slow(but="OSError")
def test_results_are_written_however_the_script_ends(profile, ending, status, message):
    done = profile(f"signal.signal(signal.SIGINT, signal.default_int_handler); main(); {ending}")
    assert (done.returncode, done.own["(step)"]) == (status, 3)
    assert done.stderr.endswith(message)
    assert "_script.py" not in done.stderr


def test_steps_stops_the_script(profile):
    done = profile(
        "try: main(10**9, 3)\nfinally: print('cleaned up')", "--steps", "2", "--warmup", "3", "--depth", "0"
    )
    assert (done.returncode, done.own["(step)"], done.own["(step)/forward/Net"]) == (0, 2, 6)
    assert "(step)/forward/Net/head" not in done.own
    assert done.stdout.startswith("cleaned up")


@pytest.mark.slow
def test_two_models_and_two_optimizers(profile):
    code = """
pairs = [(model, torch.optim.SGD(model.parameters())) for model in (Net(), Net())]
for _ in range(4):
    for model, optimizer in pairs:
        train(model, optimizer, 1)
"""
    done = profile(code)
    assert [done.own[f"(step){name}"] for name in ("", "/forward/Net#1", "/forward/Net#2/head")] == [3, 3, 4]


def test_with_no_optimizer_a_step_is_a_call_and_a_part_leads_to_the_whole(profile):
    done = profile("model = Net()\nwhile True: model.head(model.body(torch.ones(4)))", "--steps", "5")
    assert (done.own["(step)"], done.own["(step)/forward/body"], done.own["(step)/forward/head"]) == (5, 5, 5)


def test_training_in_a_thread_by_hand_with_slices_of_the_model(profile):
    code = """
import threading
def work():
    time.sleep(0.2)
    model = nn.Sequential(Net(), nn.Tanh())
    model(torch.ones(4)).backward()
    for _ in range(40):
        (model[:1](torch.ones(4)) + model[:1](torch.ones(4))).backward()
threading.Thread(target=work).start()
"""
    done = profile(code)
    assert (done.own["(step)"], done.own["(step)/forward/0"]) == (39, 80)
    assert "#" not in done.stdout
    assert "No optimizer had made an update" in done.stdout


@pytest.mark.slow
def test_an_evaluation_before_the_training_is_no_step(profile):
    code = """
model = Net()
for _ in range(5):
    model(torch.ones(4))
train(model, torch.optim.SGD(model.parameters()), 3)
"""
    done = profile(code)
    assert done.own["(step)"] == done.own["(step)/forward/Net"] == 2


@pytest.mark.hub
def test_a_hugging_face_model(profile):
    code = """
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
optimizer, tokens = torch.optim.SGD(model.parameters()), torch.arange(16)[None]
while True:
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
"""
    done = profile(code, "--steps", "1")
    assert done.own["(step)/backward/GPT2LMHeadModel/transformer/h.5/mlp/c_fc"] == 1
    assert ("0-5 (x6)" in done.stdout, "shortest are left out" in done.stdout) == (True, False)


@pytest.mark.slow
def test_a_table_that_is_long_even_when_folded_is_cut(profile):
    code = """
model = nn.Sequential(*(nn.Linear(4 + i, 5 + i) for i in range(70)), nn.Linear(74, 1))
train(model, torch.optim.SGD(model.parameters()), 2)
"""
    assert "The 12 shortest are left out" in profile(code).stdout


@pytest.mark.slow
def test_each_rank_writes_its_own_files_and_shows_the_all_reduce(profile, tmp_path):
    code = """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Net())
train(model, torch.optim.SGD(model.parameters()), 3)
torch.distributed.destroy_process_group()
"""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    done = profile(
        code,
        launcher=[*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"],
    )
    assert done.returncode == 0, done.stderr
    assert len(os.listdir(tmp_path / "out/new")) == 6
    assert [done.calls[f"profile.rank{rank}.csv"]["(step)/all-reduce"] for rank in (0, 1)] == [2, 2]
    assert done.stdout.count("A step, in ms") == 1


@pytest.mark.slow
def test_the_ranks_that_lightning_starts_are_profiled_and_stop_too(profile, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    code = """
import lightning

class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
    def training_step(self, rows):
        return self.net(rows).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

options = dict(accelerator="cpu", devices=2, strategy="ddp", logger=False, enable_checkpointing=False)
lightning.Trainer(max_epochs=1, **options).fit(Learner(), torch.utils.data.DataLoader(torch.ones(999, 4)))
"""
    done = profile(code, "--steps", "2")
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    assert [done.calls[f"profile.rank{rank}.csv"]["(step)"] for rank in (0, 1)] == [2, 2]


def test_a_missing_script_and_one_without_pytorch(tmp_path):
    (tmp_path / "plain.py").write_text("raise SystemExit(3)")
    for script, status, message in [
        ("absent.py", 1, "No such file"),
        ("plain.py", 3, "did not import PyTorch"),
    ]:
        command = [sys.executable, "-m", "stepkit", "profile", script]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, message in done.stderr, len(done.stderr.splitlines())) == (status, True, 1)
