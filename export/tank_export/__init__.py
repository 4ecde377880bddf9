"""Turns checkpoints into bundles. Torch and the compiler are imported only once they are needed."""

from .building.api import build, build_head, build_module, compile, convert, export

__all__ = ["build", "build_head", "build_module", "compile", "convert", "export"]
