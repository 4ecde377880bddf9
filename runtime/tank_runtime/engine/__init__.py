"""Continuous batching: requests go in, and each step of the model advances all that fit."""

from .core import Engine
from .request import Generation, Request

__all__ = ["Engine", "Generation", "Request"]
