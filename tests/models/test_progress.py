"""Progress on a standard error that is not a terminal."""

import contextlib
import time

import pytest

from sharktank_like import progress
from tank_export import compiler
from tank_export.diff import programs
from tank_export.portable import program as exporting
from tank_export.targets import TARGETS


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(progress, "_QUIET", 0.1)


def test_quick_work_is_silent(capsys):
    with progress.stage("Outer"), progress.progress("Inner", 2, "op") as bar:
        bar.update(2)
    assert capsys.readouterr() == ("", "")


def test_short_stages_add_up_and_a_stuck_bar_is_drawn(hasty, capsys):
    with progress.stage("Outer"):
        for _ in range(12):
            with progress.stage("Short"):
                time.sleep(0.05)
        with progress.progress("Stuck", 2, "op"):
            time.sleep(1.4)
    before, _, after = capsys.readouterr().err.partition("Stuck")
    assert "Short: 0 s\n" in before and "0/2" in after and "Outer" not in after


def test_irees_phases_are_counted(tmp_path, monkeypatch):
    counted, bar = [], progress.progress

    @contextlib.contextmanager
    def counting(title, total, unit, done):
        with bar(title, total, unit, done):
            yield
            counted.append((done(), total))

    monkeypatch.setattr(compiler, "progress", counting)
    monkeypatch.setenv("TANK_KERNEL_CACHE", str(tmp_path / "kernels"))
    (source := tmp_path / "empty.mlir").write_text("func.func @f() {\n  return\n}")
    compiler.run_compiler(source, tmp_path / "out.vmfb", compiler.target_flags(TARGETS["cpu"]))
    assert counted == [(12, 12)]


@pytest.mark.parametrize(
    ("command", "module", "function", "said"),
    [
        ("export", exporting, "export_program", "Exporting: "),
        ("compile", compiler, "compile_program", "Compiling for cpu: "),
        ("diff", programs, "compare_within", "Comparing: "),
    ],
)
def test_slow_commands_say_what_they_do(
    toy, toy_bundle, tmp_path, tank, monkeypatch, command, module, function, said
):
    def slow(*_):
        time.sleep(0.5)
        raise OSError("stopped")

    given = {"export": [toy.folder, "-o", tmp_path], "compile": [toy_bundle()], "diff": [__file__]}
    monkeypatch.setattr(module, function, slow)
    monkeypatch.setattr(progress, "_QUIET", 0.1)
    assert tank(command, *given[command], status=2).count(said) > 1
