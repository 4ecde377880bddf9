"""Program files: which language they are in, and files that hold both sides of a comparison."""

from __future__ import annotations

import re
from pathlib import Path

from tank_runtime.errors import OptionError, SourceError
from tank_runtime.files.textfiles import read_text

from . import inductor, mlir
from .alignment import compare_programs
from .structure import Difference

_START = re.compile(r"^(?:# AOT ID|module\b)", re.MULTILINE)
_HUNK = re.compile(r"^@@ -(\d+)(?:,\d+)? \+(\d+)(?:,\d+)? @@", re.MULTILINE)
_MOST_LINES = 10_000_000


def compare_files(first: Path, second: Path) -> list[Difference]:
    return _compare({"A": (first, read_text(first)), "B": (second, read_text(second))})


def compare_within(path: Path) -> list[Difference]:
    """Compares the two sides of a unified diff, or two programs that follow one another."""
    text = read_text(path)
    if _HUNK.search(text):
        return _compare({side: (path, _side(text, sign)) for side, sign in ("A-", "B+")}, partial=True)
    starts = [match.start() for match in _START.finditer(text)]
    if len(starts) != 2:
        raise OptionError(f"{path} holds neither two programs nor a unified diff. Give a second file.")
    lines = text[: starts[1]].split("\n")
    # Comments and a title just before the second program belong to it.
    while re.fullmatch(r"\s*|#(?!-\}).*|//.*|[\w-]+\.\w+", lines[-1]):
        lines.pop()
    first = "\n".join(lines)
    # Empty lines in place of the first program keep the second's line numbers.
    return _compare({"A": (path, first), "B": (path, "\n" * first.count("\n") + text[len(first) :])})


def _compare(sides: dict[str, tuple[Path, str]], partial: bool = False) -> list[Difference]:
    languages, programs = [], []
    for path, text in sides.values():
        if mlir.matches(text) and "async_compile" not in text:
            languages.append("MLIR")
            programs.append(mlir.read(text))
        elif inductor.matches(text):
            languages.append("Python")
            programs.append(inductor.read(text, partial))
        else:
            raise SourceError(
                f"{path} is not MLIR, the output of torch.compile, a parameter file or a bundle."
            )
    if languages[0] != languages[1]:
        raise OptionError(
            f"{sides['A'][0]} is {languages[0]} and {sides['B'][0]} is {languages[1]}. Give two alike."
        )
    return compare_programs(*programs)


def _side(patch: str, sign: str) -> str:
    """Returns what a unified diff shows of one of its files, each line at its own number."""
    lines: list[str] = []
    in_hunk = False
    for line, following in zip(patch.split("\n"), [*patch.split("\n")[1:], ""], strict=True):
        if hunk := _HUNK.match(line):
            in_hunk = True
            lines += [""] * (min(int(hunk[1 if sign == "-" else 2]), _MOST_LINES) - 1 - len(lines))
        elif line.startswith("--- ") and following.startswith("+++ "):
            in_hunk = False
        elif in_hunk and line[:1] in ("", " ", sign):
            lines.append(line[1:])
    return "\n".join(lines)
