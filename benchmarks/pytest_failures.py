"""A pytest plugin that prints each failure at once, so that the log of an interrupted run still has its tracebacks."""

import sys
from typing import Any


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", file=sys.__stdout__, flush=True)


pytest_collectreport = pytest_runtest_logreport
