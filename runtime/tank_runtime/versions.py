"""The versions of tank and of the tools that it is built on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from importlib import metadata

#: Distribution names: of the full install, and of the serving-only one.
FULL, SERVING = "sharktank-like", "tank-runtime"
IREE_RUNTIME, IREE_COMPILER = "iree-base-runtime", "iree-base-compiler"
COMPILING = (FULL, IREE_COMPILER, IREE_RUNTIME, "triton", "ziglang")
BUILDING = (*COMPILING, "torch", "iree-turbine")


def tool_versions(names: Iterable[str] = BUILDING) -> dict[str, str]:
    """By distribution name. One that is not installed is left out."""
    versions = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def own_version() -> str:
    return next(iter(tool_versions([FULL, SERVING]).values()), "unknown")
