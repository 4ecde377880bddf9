"""The versions of the tools that write a bundle."""

from __future__ import annotations

import contextlib
from importlib import metadata

_EXPORTING = ("torch", "iree-turbine")
_COMPILING = ("sharktank-like", "iree-base-compiler", "iree-base-runtime", "triton", "ziglang")


def tool_versions(compiling_only: bool = False) -> dict[str, str]:
    """By distribution name. One that is not installed is left out."""
    versions = {}
    for name in _COMPILING if compiling_only else _COMPILING + _EXPORTING:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
