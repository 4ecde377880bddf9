"""Turns checkpoints into bundles. Torch and the compiler are imported only once they are needed."""

from .api import build, compile, convert, export

__all__ = ["build", "compile", "convert", "export"]
