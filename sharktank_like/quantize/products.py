"""Sees each product of activations with a weight matrix, also those deep inside an op's reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..model.checkpoint import Checkpoint
from ..tensor_names import WEIGHT


class Product(NamedTuple):
    matrix: str
    #: The rows of the matrix that took part start here. In a stack they are those of one expert.
    first_row: int
    #: This is `[tokens, inputs]`, or the tokens' ids if the matrix was looked up as a table.
    x: Tensor
    y: Tensor


class ProductWatcher(TorchFunctionMode):
    """Gives a model its unquantized tensors through `parameter`, and knows them again by their memory."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, note: Callable[[Product], None]) -> None:
        super().__init__()
        self._checkpoint, self._device, self._note = checkpoint, device, note
        config = checkpoint.config
        self._watched = {name + WEIGHT for name in config.matrices().keys() - config.unquantized_matrices}
        self._loaded: dict[str, Tensor] = {}
        #: The last piece of a matrix that a reference widened to f32, with its name and its first row.
        self._widened: tuple[Tensor, str, int] | None = None

    def parameter(self, name: str) -> Tensor:
        if name not in self._loaded:
            self._loaded[name] = self._checkpoint.tensors[name].load().to(self._device).contiguous()
        return self._loaded[name]

    def unload(self) -> None:
        self._loaded, self._widened = {}, None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is Tensor.float and (place := self._place(args[0])):
            self._widened = result, *place
        elif func in (F.linear, torch.bmm, F.embedding) and (place := self._place(args[1])):
            self._note(Product(*place, args[0] if func is F.embedding else args[0].flatten(0, -2), result))
        return result

    def _place(self, piece: Tensor) -> tuple[str, int] | None:
        """Returns the matrix that `piece` is a view of, and the row at which it starts."""
        address = piece.data_ptr()
        if self._widened and address == self._widened[0].data_ptr():
            return self._widened[1:]
        for name, whole in self._loaded.items():
            if name in self._watched and 0 <= (offset := address - whole.data_ptr()) < whole.nbytes:
                return name.removesuffix(WEIGHT), offset // whole[0].nbytes
        return None
