"""Continuous batching: requests go in, and each step of the model advances all that fit."""

from .core import Engine
from .request import Generation, Request
from .scheduler import Group

__all__ = ["Engine", "Generation", "Group", "Request"]
