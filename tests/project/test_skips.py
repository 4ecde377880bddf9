"""CI must not pass by skipping."""

import os
import subprocess
import sys

import pytest

from support import ROOT

TESTS = """
import pytest
def test_listed(): pytest.skip("It takes 7 GB.")
def test_unlisted(): pytest.importorskip("no_such_peer")
@pytest.mark.skipif(True, reason="needs ../shared")
def test_marked(): pass
"""


@pytest.mark.parametrize("ci, summary", [("true", "1 failed, 1 skipped, 2 errors"), ("", "4 skipped")])
def test_only_listed_skips_pass_in_ci(tmp_path, ci, summary):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_peer')\n")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "support.skips", "--continue-on-collection-errors"]
    env = os.environ | {"CI": ci, "PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(summary), done.stdout
