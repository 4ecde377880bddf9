"""In CI, a skipped test fails unless `.ci/allowed_skips.txt` lists its reason."""

import os
from fnmatch import fnmatchcase

import pytest

from support import ROOT

_LINES = (ROOT / ".ci/allowed_skips.txt").read_text().splitlines()
_ALLOWED = [line for line in _LINES if line and not line.startswith("#")]


def _fail_if_unlisted(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not any(fnmatchcase(reason, pattern) for pattern in _ALLOWED):
            report.outcome = "failed"
            report.longrepr = f"Skipped in CI for a reason that .ci/allowed_skips.txt does not list: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_unlisted((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_unlisted((yield))
