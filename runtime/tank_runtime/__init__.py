"""Runs tank bundles. Imports neither torch nor the compiler."""

from .errors import TankError

__all__ = ["TankError"]
