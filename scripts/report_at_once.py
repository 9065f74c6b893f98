"""A pytest plugin for runs that may be killed: it prints what pytest would keep for its summary."""

import faulthandler
import os
import signal
import sys

import pytest


class Reporter:
    def __init__(self) -> None:
        # Output is captured while a test runs.
        self._log = os.fdopen(os.dup(sys.stderr.fileno()), "w", buffering=1)
        # A test that is stuck in native code cannot take Ctrl-C, but this still shows where it is.
        faulthandler.register(signal.SIGINT, self._log, chain=True)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", file=self._log)
        if report.when == "call":
            for name, value in report.user_properties:
                print(f"\n{name}: {value}", file=self._log)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Reporter())
