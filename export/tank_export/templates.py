"""Renders the templates that sit beside our Python files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2


def render(beside: str, name: str, /, **values: Any) -> str:
    """The template `name`, from the folder of the file `beside`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(beside).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name).render(**values)


def quoted(text: object) -> str:
    """An MLIR string literal."""
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:02X}" for b in str(text).encode())
    return f'"{"".join(plain)}"'
