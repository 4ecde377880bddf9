"""Continuous batching: requests go in, and each step of the model advances all that fit."""

from .core import Engine
from .generation import Generation
from .request import Request
from .state import Group

__all__ = ["Engine", "Generation", "Group", "Request"]
