"""Reads MLIR text line by line, so that any dialect, any release and a truncated dump can be compared."""

from __future__ import annotations

import re
from collections.abc import Iterator

import xxhash

from .structure import Scope, Statement, without_paths

_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_STRINGS = re.compile(_STRING)
_NOISE = re.compile(rf"{_STRING}|//|\bloc\(")
_BRACKET = re.compile(rf"{_STRING}|[()]")
_SCOPE = re.compile(r'\w+\.(?:func|executable(?:\.source)?) +(\w+ +)?@([\w.$-]+|"[^"]*")')
_NAME = re.compile(rf"{_STRING}|%[\w.$-]+|[@#][\w.$-]+|dense_resource<[^>]*>")
_DEFINES = re.compile(r"(?::\d+)?(?:, *%[\w.$:-]+)* *=(?!=)")
_OP = re.compile(r'(?:%[^=]*= *)?"?([a-z_][\w.]*)')
_CONSTANT = re.compile(r"(%[\w.$-]+) = (?:torch\.constant\.(\w+)|arith\.constant) ?(.*)")
_ALIAS = re.compile(r"(#[\w.$-]+) = (.*)")
_RESOURCE = re.compile(r'^[ \t]*([\w.$-]+|"[^"\n]*"): "(0x\w*)"', re.MULTILINE)
_NUMBERING = re.compile(r"(?<=dispatch)_\d+|[._]\d+$")


def matches(text: str) -> bool:
    return bool(re.search(r'^[ \t]*(?:"?(?:builtin\.)?module\b.*\{|\w+\.func |%\S+ = )', text, re.MULTILINE))


def read(text: str) -> list[Scope]:
    text, _, resources = text.partition("{-#")
    # An alias is replaced by its value, and a constant's name by the checksum of its data.
    inline = {
        f"dense_resource<{name}>": f"data<{xxhash.xxh3_64_hexdigest(data.encode())}>"
        for name, data in _RESOURCE.findall(resources)
    }
    grouped = _group(text, inline)
    symbols = {f"@{scope.name}": scope for scope in grouped if scope.stem != scope.name}
    for scope, lines in grouped.items():
        scope.statements = list(_statements(lines, dict(inline), symbols))
    top = next(iter(grouped))
    top.statements.sort(key=lambda statement: statement.key if statement.op == "util.global" else "")
    return list(grouped)


def _group(text: str, inline: dict[str, str]) -> dict[Scope, list[tuple[int, str]]]:
    """Returns the lines of each scope. Aliases go into `inline`."""
    top = current = Scope("", "")
    grouped: dict[Scope, list[tuple[int, str]]] = {top: []}
    depth = 0
    for number, raw in enumerate(text.split("\n"), 1):
        line = " ".join(_without_noise(raw).split())
        if alias := _ALIAS.fullmatch(line):
            inline[alias[1]] = _NAME.sub(lambda name: inline.get(name[0], name[0]), alias[2])
            continue
        if not line or re.fullmatch(r"#[\w.$-]+ =", line):
            continue
        if current is top and (start := _SCOPE.match(line)):
            # A public name is part of the interface, whatever number it ends in.
            private = (start[1] or "").strip() == "private"
            current = Scope(start[2], _NUMBERING.sub("", start[2]) + "*" if private else start[2])
            grouped[current] = []
        grouped[current].append((number, line))
        if current is not top:
            bare = _STRINGS.sub("", line)
            depth += bare.count("{") - bare.count("}") + bare.count("(") - bare.count(")")
            if depth <= 0:
                current, depth = top, 0
    return grouped


def _without_noise(line: str) -> str:
    """Drops comments and locations."""
    position = 0
    while ("//" in line or "loc(" in line) and (found := _NOISE.search(line, position)):
        if found[0] == "//":
            return line[: found.start()]
        position = found.end()
        if found[0] == "loc(":
            depth, end = 1, len(line)
            for bracket in _BRACKET.finditer(line, position):
                depth += (bracket[0] == "(") - (bracket[0] == ")")
                if not depth:
                    end = bracket.end()
                    break
            before = line[: found.start()].rstrip()
            line, position = before + line[end:], len(before)
    return line


def _statements(
    lines: list[tuple[int, str]], inline: dict[str, str], symbols: dict[str, Scope]
) -> Iterator[Statement]:
    values: dict[str, tuple[Statement, int]] = {}
    for number, line in lines:
        if constant := _CONSTANT.fullmatch(line):
            inline[constant[1]] = f"({constant[3]})" if " : " in constant[3] else constant[3] or constant[2]
        else:
            yield _statement(number, line, values, inline, symbols)


def _statement(
    number: int,
    line: str,
    values: dict[str, tuple[Statement, int]],
    inline: dict[str, str],
    symbols: dict[str, Scope],
) -> Statement:
    op = _OP.match(line)
    statement, defined = Statement(number, op[1] if op else ""), {}
    has_arguments = line.startswith("^") or statement.op.endswith(".func")

    def replace(found: re.Match[str]) -> str:
        name = found[0]
        if name in symbols:
            return statement.hole(name, (symbols[name].symbol, 0))
        if name[0] != "%":
            return inline.get(name) or (re.sub(r"(?<=dispatch)_\d+", "", name) if name[0] == "@" else name)
        if has_arguments or _DEFINES.match(line, found.end()) or not (name in values or name in inline):
            defined[name] = (statement, len(statement.names))
            return statement.hole(name)
        return inline[name] if name in inline else statement.hole(name, values[name])

    statement.key = without_paths(_NAME.sub(replace, line)).replace("\\22", '"')
    values |= defined
    for name in defined:
        inline.pop(name, None)
    return statement
