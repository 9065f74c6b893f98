"""Collects each benchmark's figures, and prints them last beside their targets."""

import pytest

from stepkit._bench import report

KERNEL_LINES = pytest.StashKey[list]()
OTHER_LINES = pytest.StashKey[list]()
VERDICTS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--device", help="cpu or cuda (default: a GPU if there is one)")
    parser.addoption(
        "--rounds", type=int, help="timed calls of each way (default: 21 on the CPU, 40 on a GPU)"
    )
    parser.addoption(
        "--seconds",
        type=float,
        default=60,
        help="how long a comparison of steps may take turns to narrow its intervals (default: 60)",
    )
    parser.addoption(
        "--fail-on-miss", action="store_true", help="fail if a target is missed, or if noise hides it"
    )


def pytest_configure(config):
    config.option.device = config.option.device or report.default_device()
    config.option.rounds = config.option.rounds or (21 if config.option.device == "cpu" else 40)
    config.stash[KERNEL_LINES], config.stash[OTHER_LINES], config.stash[VERDICTS] = [], [], []


@pytest.fixture
def device(pytestconfig):
    return pytestconfig.option.device


@pytest.fixture
def rounds(pytestconfig):
    return pytestconfig.option.rounds


@pytest.fixture
def seconds(pytestconfig):
    return pytestconfig.option.seconds


@pytest.fixture
def one_thread():
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def show(pytestconfig, record_property):
    """Takes a line, and a dict from each target's description to whether it was met, or None for noise."""

    def add(line, targets, *, kernel=False):
        words = {
            target: "NOISE" if met is None else "ok" if met else "MISS" for target, met in targets.items()
        }
        verdicts = "".join(f"  {target} {word}" for target, word in words.items())
        pytestconfig.stash[VERDICTS].extend(words.values())
        pytestconfig.stash[KERNEL_LINES if kernel else OTHER_LINES].append(line + verdicts)
        record_property("figures", line + verdicts)

    return add


def pytest_sessionfinish(session):
    all_are_met = set(session.config.stash[VERDICTS]) <= {"ok"}
    if session.config.option.fail_on_miss and not all_are_met and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    kernels, others = config.stash[KERNEL_LINES], config.stash[OTHER_LINES]
    terminalreporter.section(f"stepkit on {config.option.device}")
    for line in [report.LEGEND, "", f"{report.HEADER}  targets", *kernels, ""] if kernels else []:
        terminalreporter.write_line(line)
    for line in others:
        terminalreporter.write_line(line)
    missed, hidden = map(config.stash[VERDICTS].count, ("MISS", "NOISE"))
    terminalreporter.write_line(f"Targets missed: {missed}" + f"; hidden by noise: {hidden}" * bool(hidden))
