"""What sequences keep between steps. Each kind of state has a manager, and `StateCache` joins them."""

from .cache import StateCache
from .sequence import Group, Sequence

__all__ = ["Group", "Sequence", "StateCache"]
