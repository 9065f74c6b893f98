"""Runs a script that knows nothing of stepkit, plainly and under `stepkit run`."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from stepkit.swap._sizes import parse_size

COMMON = """
import hashlib, os, re, sys, torch
from torch import nn
torch.set_num_threads(1)
torch.manual_seed(0)

def stack():
    return nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(256, 256), nn.Tanh())))

def show(model):
    digest = hashlib.sha256()
    for p in model.parameters():
        digest.update(p.detach().flatten().view(torch.uint8).numpy())
    os.write(1, f"weights {digest.hexdigest()}\\n".encode())

def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def python(folder, *arguments):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PATH": path,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, env=environment, timeout=600)


def write(folder, source, name="train.py"):
    (folder / name).write_text(COMMON + textwrap.dedent(source))


def size(text):
    return parse_size("", "", text).on(-1)


def weights(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return sorted(re.findall("weights [^ ].*", done.stdout))


def as_plain(folder, budget, *command, plain=None, options=()):
    """Returns the run under the budget, which has to print the plain run's weights."""
    expected = weights(python(folder, *(plain or command)))
    ours = python(folder, "-m", "stepkit", "run", "--budget", budget, *options, *command)
    assert expected
    assert weights(ours) == expected
    peak, unswapped = re.search(r"ensors peaked at (.*?), .*\((.*?) without", ours.stdout, re.S).groups()
    assert size(peak) <= size(budget) < 0.8 * size(unswapped), ours.stdout
    return ours


def named_share(text):
    """Of a printed report's peak: the kinds but "other", and the rows that name that."""
    kinds, other = re.search(r'by kind:\n(.*?)  other.*?"other":\n(.*?)\n\n', text, re.S).groups()
    rows = [row for row in (kinds + other).splitlines() if not re.match(r" *(\(the rest|tensors from)", row)]
    named = sum(size(re.search(r"([\d.]+ \w+) +\d+%$", row)[1].replace("0 bytes", "1B")) for row in rows)
    return named / size(re.search(r"\npeak +(.*?B)", text)[1])
