"""Several tokens a step: a proposer guesses the next ones, and one step of the model checks them all.

The engine knows only `Speculation`. A new proposer is one file here, and a line in `loader.py`.
"""

from .interface import Speculation
from .proposer import Proposer
from .speculator import Speculator

__all__ = ["Proposer", "Speculation", "Speculator"]
