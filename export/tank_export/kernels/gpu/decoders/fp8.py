"""fp8 codes stay as they are, for the matrix units. A kernel that needs them wider calls `widen`."""

from .wide import load

__all__ = ["load"]
