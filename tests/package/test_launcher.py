"""A program gives the same output and status under `stepkit run` and `stepkit profile` as under Python."""

import os
import py_compile
import re
import signal
import subprocess
import sys
import textwrap
import zipapp
from pathlib import Path

import pytest

import stepkit

pytestmark = pytest.mark.subprocess

PACKAGES = str(Path(stepkit.__file__).parent.parent)
LIBRARIES = [entry for entry in sys.path if entry.endswith("-packages")]
WORLD = """
import os, sys
print(sys.argv, sys.orig_argv, sys.path, sys.flags, sorted(os.environ.items()), sep="\\n")
print({name: type(value).__name__ for name, value in globals().items()}, globals().get("__file__"))
print(__spec__ and (__spec__.name, __spec__.origin), __package__, sys._getframe().f_code.co_filename)
"""
TRAINING = """
import torch
torch.manual_seed(0)
optimizer = torch.optim.SGD((model := torch.nn.Linear(64, 64)).parameters())
for _ in range(3):
    model(torch.ones(64)).tanh().sum().backward()
    optimizer.step()
print(model.weight.sum().item())
"""


@pytest.fixture
def compare(tmp_path):
    """Runs a command both ways, and returns the run under stepkit. Its own words come last on each stream."""

    def run(
        *command, options=(), launcher=("-m", "stepkit", "run"), stdin="", python=sys.executable, **variables
    ):
        path = os.pathsep.join([*filter(None, [variables.pop("PYTHONPATH", "")]), PACKAGES, *LIBRARIES])
        environment = os.environ | {"PYTHONPATH": path} | variables
        plain, ours = (
            subprocess.run(
                [python, *options, *words, *command],
                input=stdin,
                cwd=tmp_path,
                env=environment,
                capture_output=True,
                text=True,
                timeout=300,
                # A process that is started in the background ignores SIGINT, and so would its children.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            for words in ((), launcher)
        )
        printed = re.split(r"\n(?:stepkit: \d+ (?:step|evaluation)|Types, in ms)", ours.stdout)[0]
        assert (printed, ours.returncode) == (plain.stdout, plain.returncode), ours.stderr
        assert (
            ours.stderr.partition("stepkit: ")[0].rstrip() == plain.stderr.rstrip() or "profile" in launcher
        )
        return ours

    return run


@pytest.fixture
def programs(tmp_path):
    """The same program in each form that Python runs."""
    (tmp_path / "app").mkdir()
    for name in ("app/__main__.py", "app/train.py", "train.py"):
        (tmp_path / name).write_text(WORLD)
    (tmp_path / "link.py").symlink_to("app/train.py")
    zipapp.create_archive(tmp_path / "app", tmp_path / "app.pyz")
    for name in ("train.pyc", "compiled"):
        py_compile.compile(tmp_path / "train.py", tmp_path / name)


FORMS = ["train.py", "./app/../train.py", "link.py", "app", "app/", "app.pyz", "train.pyc", "compiled", "-"]


@pytest.mark.parametrize("form", [*FORMS, "-m train", "-m app", "-m app.train"])
def test_every_form_of_program_sees_the_same_world(compare, programs, form):
    done = compare(*form.split(), "--budget", "a b", "--", "-m", "", stdin=WORLD)
    assert done.returncode == 0


@pytest.mark.parametrize("form", ["train.py", "app", "-m train"])
def test_a_safe_path_keeps_every_entry(compare, programs, form):
    assert compare(*form.split(), PYTHONSAFEPATH="1", PYTHONPATH="app").returncode == 0


@pytest.mark.parametrize("options", ["-I", "-E -s", "-OO -X utf8 -W error", "-S"])
def test_python_s_own_options_hold(compare, programs, tmp_path, options):
    # Some of the options ignore PYTHONPATH, so this is an environment that has the package under test.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "stepkit.pth").write_text(PACKAGES)
    assert compare("train.py", options=options.split(), python=tmp_path / "env/bin/python").returncode == 0


def test_the_command_itself_and_joined_options(compare, programs, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/stepkit").write_text("import sys\nfrom stepkit._cli import main\nsys.exit(main())")
    for launcher in (["bin/stepkit", "run"], ["-mstepkit", "profile"]):
        compare("train.py", options=["-u"], launcher=launcher)
    command = [sys.executable, "-Bmstepkit", "run", "train.py"]
    environment = os.environ | {"PYTHONPATH": PACKAGES}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.splitlines()[1] == str([sys.executable, "-B", "train.py"])


ENDINGS = {
    "a status": ("sys.exit(259)", 3),
    "a message": ("sys.exit('no data')", 1),
    "an exception": ("def f(): raise KeyError(1) from OSError()\nf()", 1),
    "a syntax error": ("def f(:", 1),
    "Ctrl-C": ("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)", -signal.SIGINT),
    "SIGTERM": ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM),
    "a hook that exits": ("sys.excepthook = lambda *_: sys.exit(9)\n1 / 0", 9),
    "a hook that fails": ("sys.excepthook = lambda *_: [][0]\n1 / 0", 1),
    "closed streams": ("atexit._clear(); sys.stdout.close(); sys.stderr.close()", 0),
    "a thread": ("threading.Timer(0.1, print, ['late']).start()", 0),
    "a fork": ("if os.fork(): print(os.wait()[1])\nelse: sys.exit(4)", 0),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_every_ending(compare, tmp_path, name):
    ending, status = ENDINGS[name]
    start = "import atexit, os, signal, sys, threading, time\n"
    at_exit = "atexit.register(lambda: print('at exit', repr(getattr(sys, 'last_value', None))))\n"
    (tmp_path / "train.py").write_text(start + at_exit + ending)
    assert compare("train.py").returncode == status


def test_spawned_processes_find_the_script(compare, tmp_path):
    script = """
        import multiprocessing, sys
        def world():
            return __name__, sys.argv, sys.path
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(world))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    assert "__mp_main__" in compare("train.py", "x").stdout


def test_a_program_s_own_files_come_before_the_standard_library(compare, tmp_path):
    names = ["argparse", "html", "json", "math", "random", "signal", "statistics", "typing"]
    (tmp_path / "later").mkdir()
    for path in [*names, "later/fractions"]:
        (tmp_path / f"{path}.py").write_text("print('own', __name__)")
    script = f"print('first'); import {', '.join(names)}, sys; sys.path.insert(0, 'later'); import fractions"
    (tmp_path / "train.py").write_text(script)
    for variables in ({}, {"PYTHONPATH": str(tmp_path)}):
        assert "own statistics" in compare("train.py", **variables).stdout


def test_a_standard_module_is_not_loaded_twice(tmp_path):
    script = "import threading, stepkit._script as ours; print(ours.threading is threading)"
    (tmp_path / "train.py").write_text(script)
    command, environment = (
        [sys.executable, "-m", "stepkit", "run", "train.py"],
        os.environ | {"PYTHONPATH": PACKAGES},
    )
    assert subprocess.check_output(command, cwd=tmp_path, env=environment) == b"True\n"


@pytest.mark.parametrize("launcher", ["run --budget 1GiB", "profile"])
@pytest.mark.slow
def test_training_with_variables_that_the_script_sets_and_files_of_its_own(compare, tmp_path, launcher):
    """OpenMP reads its variables when it is loaded, and binds the thread that loads it."""
    script = """
        import os, sys
        print([name for name in ("gomp", "blas", "numpy", "torch") if name in open("/proc/self/maps").read()])
        os.environ.update(OMP_NUM_THREADS="1", OMP_PROC_BIND="true", OPENBLAS_NUM_THREADS="1")
        log = open("log.txt", "w")  # it is never closed
        import torch
        print("torch._dynamo" in sys.modules)  # which reads its variables, too, when it is loaded
    """
    end = """
        print(torch.get_num_threads(), os.sched_getaffinity(0))
        import html, statistics
        log.write("written")
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script) + TRAINING + textwrap.dedent(end))
    for name in ("html", "statistics"):
        (tmp_path / f"{name}.py").write_text("print('own', __name__)")
    done = compare("train.py", launcher=["-m", "stepkit", *launcher.split(), "-o", "out"])
    assert (done.returncode, done.stdout[:3], "\n1 {" in done.stdout) == (0, "[]\n", True)
    assert "Wrote" in done.stdout
    assert (tmp_path / "log.txt").read_text() == "written"


@pytest.mark.parametrize(("options", "changes"), [([], 0), (["--budget", "1GiB"], 1)])
@pytest.mark.slow
def test_only_a_budget_changes_a_gpu_s_allocator(tmp_path, options, changes):
    spy = """
        from stepkit import _memory
        calls = []
        _memory._frameworks.named = lambda name, named=_memory._frameworks.named: spy_on(named(name))
        def spy_on(framework):
            framework.use_virtual_gpu_memory = lambda: calls.append(framework)
            return framework
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(spy) + TRAINING + "print(len(calls))")
    command = [sys.executable, "-m", "stepkit", "run", *options, "train.py"]
    environment = os.environ | {"PYTHONPATH": PACKAGES}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert f"\n{changes}\n\nstepkit: 3 steps" in done.stdout


@pytest.mark.slow
def test_on_the_system_s_own_python(compare, tmp_path):
    """Debian's is not position-independent, so the address that it gives for `free` is a stub's."""
    python = Path("/usr/bin/python{}.{}".format(*sys.version_info))
    if not python.exists():
        pytest.skip(f"there is no {python}")
    counted = """
        import sys
        if stepkit := sys.modules.get("stepkit"):
            tensor = torch.ones(1 << 20)
            assert stepkit.memory_stats("cpu").allocated_bytes >= tensor.nbytes
    """
    (tmp_path / "train.py").write_text(TRAINING + textwrap.dedent(counted))
    done = compare("train.py", python=python, options=["-W", "error::UserWarning"])
    assert (done.returncode, "stepkit: 3 steps" in done.stdout) == (0, True)
