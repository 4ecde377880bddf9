"""LoRA adapters: reading them, matching them to a model's linears, and packing them for the kernels."""

from .factors import Factors, read_adapter
from .files import adapter_files
from .packing import pack_adapters

__all__ = ["Factors", "adapter_files", "pack_adapters", "read_adapter"]
