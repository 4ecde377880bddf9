"""Reads the Python that torch.compile writes: Inductor's output code and FX graphs. It is never run."""

from __future__ import annotations

import re
from collections.abc import Iterator

from .structure import Scope, Statement, without_paths

_KERNEL = re.compile(r"(\w+) = async_compile\.\w+\(")
_DEFINITION = re.compile(r"(?:def|class) (\w+)")
#: A comment that records a setting is kept: it may be all that tells two runs apart.
_SETTING = re.compile(r"#.*\b(?:\w+\.){2,}\w+ *= *\S")
_CODE = re.compile(r"""(?:'[^'\n]*'|"[^"\n]*"|[^#]|#(?=include|pragma|define|if|else|endif))*""")
#: These statements only free memory.
_RELEASES = re.compile(r"(?:^|; *)del [\w, ]+$|; *(?:\w+ = )+None$")
_TARGETS = re.compile(r"""(?:auto |for )?((?:\w+, )*\w+),?(?:: "[^"]*")? (?:=|in) """)
_IDENTIFIER = re.compile(r"(?<![\w.])[A-Za-z_]\w*")
_OP = re.compile(r"(?:torch\.ops\.)?([A-Za-z_][\w.]*)\(")
_NUMBERING = re.compile(r"_\d+$")
_GENERATED = re.compile(r"(?:_|(?<=^buf)|(?<=^tmp))\d+$")


def matches(text: str) -> bool:
    return bool(
        re.search(r"^[ \t]*(?:import \w|from [\w.]+ import |def \w+\()|torch\.ops\.", text, re.MULTILINE)
    )


def read(text: str, partial: bool = False) -> list[Scope]:
    """In a `partial` text, such as one side of a patch, a name may be used without its definition."""
    grouped = _group(text)
    symbols = {scope.name: scope for scope in grouped if scope.name}
    for scope, lines in grouped.items():
        values: dict[str, tuple[Statement, int]] = {}
        local = bool(scope.name)
        scope.statements = [_statement(*line, values, symbols, local, partial) for line in lines]
    return list(grouped)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # A dump may have a title before its first line of code.
    start = re.search(r"^# AOT ID", text, re.MULTILINE)
    title_lines = text.count("\n", 0, start.start()) if start else 0
    for number, line in enumerate(text.split("\n"), 1):
        if _SETTING.match(line.lstrip()):
            yield number, line.rstrip()
        elif number > title_lines and not re.fullmatch(r"[\w-]+\.py\s*", line):
            code = (_CODE.match(line)[0] if "#" in line else line).rstrip()  # type: ignore[index]
            if kept := _RELEASES.sub("", code.lstrip()):
                yield number, code[: len(code) - len(code.lstrip())] + kept


def _group(text: str) -> dict[Scope, list[tuple[int, str]]]:
    top = current = Scope("", "")
    grouped: dict[Scope, list[tuple[int, str]]] = {top: []}
    in_kernel = False
    for number, line in _lines(text):
        awaits_name = current is not top and not current.name
        if not in_kernel and line[0] not in " \t)":
            named = _KERNEL.match(line) or _DEFINITION.match(line)
            if not awaits_name:
                current = Scope("", "") if named or line[0] == "@" else top
            if named:
                current.name, current.stem = named[1], _NUMBERING.sub("", named[1])
                in_kernel = named.re is _KERNEL and line.count("'''") == 1
        elif in_kernel and "'''" in line:
            in_kernel = False
        grouped.setdefault(current, []).append((number, line))
    return grouped


def _statement(
    number: int,
    line: str,
    values: dict[str, tuple[Statement, int]],
    symbols: dict[str, Scope],
    local: bool,
    partial: bool,
) -> Statement:
    # The indentation is part of the key: it says which loop a statement is in.
    indent = len(line) - len(line.lstrip())
    call, targets = _OP.search(line), _TARGETS.match(line, indent)
    is_header = line.startswith("def ", indent)
    statement, defined = (
        Statement(number, _NUMBERING.sub("", call[1].removesuffix(".run")) if call else ""),
        {},
    )

    def replace(found: re.Match[str]) -> str:
        name, before, after = found[0], line[found.start() - 1 : found.start()], line[found.end() :][:2]
        if name in symbols:
            return statement.hole(name, (symbols[name].symbol, 0))
        if before in ("'", '"') or (after[:1] == "=" and after != "=="):
            return name
        is_target = targets and targets.start(1) <= found.start() < targets.end(1)
        if (is_target and (local or indent)) or (is_header and name[-1].isdigit() and after[:1] != "("):
            defined[name] = (statement, len(statement.names))
            return statement.hole(name)
        if name in values or (partial and _GENERATED.search(name)):
            return statement.hole(name, None if partial else values[name])
        return name

    statement.key = without_paths(_IDENTIFIER.sub(replace, line))
    values |= defined
    return statement
