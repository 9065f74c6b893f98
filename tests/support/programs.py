"""Runs a piece of Python in a process of its own."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import os, re, resource, stepkit
MiB = 2**20

def resident(field="VmRSS"):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def reset_resident_peak():
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")

def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
"""


def run(*pieces, **variables):
    """The program's own assertions are the test. Returns what it printed."""
    source = PRELUDE + "\n".join(map(textwrap.dedent, pieces))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, "-W", "error::UserWarning", "-c", source]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
