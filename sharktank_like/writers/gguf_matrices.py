"""The bytes of a GGUF file's tensors. A matrix keeps the source's codes where it can, or else is rounded."""

from __future__ import annotations

import math
from collections.abc import Mapping

import gguf
import numpy as np
import torch
from torch import Tensor

from ..families.tensor_names import Tensors
from ..formats import WeightFormat
from ..model.checkpoint import Checkpoint
from ..quantize import rounding
from ..quantize.calibrate import Calibration
from ..quantize.moments import Moments
from ..quantize.reading import chunked
from ..quantize.recoding import can_hold, recode
from ..tensor_names import WEIGHT
from ..tensors import UNQUANTIZED
from . import gguf_values
from .gguf_blocks import WRITTEN, join_blocks
from .gguf_mixes import bits_of, ggml_type
from .origins import Origins


class GgufTensors:
    """`values` has the tensors under GGUF's names and in its arrangement. Types are named in lower case."""

    def __init__(self, checkpoint: Checkpoint, values: Tensors, origins: Origins) -> None:
        self.checkpoint, self.origins = checkpoint, origins
        head = checkpoint.config.lm_head_name + WEIGHT

        def place(name: str) -> float:
            """Calibration runs the layers once, in order. So the LM head comes last, even if it is tied."""
            return int(name.split(".")[1]) if name.startswith("blk.") else math.inf if name == head else -1

        self.values = {name: values[name] for name in sorted(values, key=place)}
        routers = {name + WEIGHT for name in checkpoint.config.routers}
        #: These tensors may have any type. The others are f32.
        self.matrices = {
            name: tensor.type.shape
            for name, tensor in self.values.items()
            if len(tensor.type.shape) > 1 and name not in routers
        }

    def size(self, name: str, kind: str) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.values[name].type.shape, ggml_type(kind)))

    def keeps_codes(self, name: str, kind: str) -> bool:
        formats = self.checkpoint.formats
        if kind not in WRITTEN or not formats or not (origin := self.origins.of(name)):
            return False
        form = WeightFormat.in_groups(kind)
        held = all(each in formats and can_hold(form, formats[each]) for each in origin.matrices)
        return held and origin.columns is None

    def would_round(self, types: Mapping[str, str]) -> bool:
        return any(kind in WRITTEN and not self.keeps_codes(name, kind) for name, kind in types.items())

    def own_type(self, name: str) -> str:
        """Returns the smallest type that holds the matrix as the source has it."""
        if holders := [kind for kind in WRITTEN if self.keeps_codes(name, kind)]:
            return min(holders, key=bits_of)
        origin = self.origins.of(name) if self.checkpoint.formats else None
        stored = (
            {self.checkpoint.weight_format(each).storage for each in origin.matrices} if origin else set()
        )
        return stored.pop() if len(stored) == 1 and stored <= set(UNQUANTIZED) else self.checkpoint.dtype

    def encode(self, name: str, kind: str, calibration: Calibration) -> np.ndarray:
        if self.keeps_codes(name, kind):
            return self._kept(name, kind).numpy()
        if kind in UNQUANTIZED or (kind == "q8_0" and not calibration.compensates):
            return gguf_values.encode(name, self.values[name].load(), ggml_type(kind))
        moments, tensor, form = (
            self._moments(name, calibration),
            self.values[name],
            WeightFormat.in_groups(kind),
        )
        values = tensor.load().flatten(0, -2)
        chunks = chunked(values, None, WeightFormat(tensor.type.dtype), values.shape)
        matrix = rounding.Unrounded(name, (len(values), values.shape[1]), chunks, moments)
        check = rounding.range_check(name, form, gguf_values.ADVICE)
        encoded = torch.empty(len(values), self.size(name, kind) // len(values), dtype=torch.uint8)
        for span, codes, factors in rounding.round_groups(
            matrix, form, lambda rows, _, rounded: check.add(rows, rounded), gguf_values.ADVICE
        ):
            encoded[span] = join_blocks(kind, codes, factors)
        check.finish()
        return encoded.numpy()

    def _kept(self, name: str, kind: str) -> Tensor:
        origin, form = self.origins.of(name), WeightFormat.in_groups(kind)
        assert origin
        pieces = (piece for matrix in origin.matrices for piece in recode(self.checkpoint, matrix, form))
        rows = torch.cat([join_blocks(kind, codes, factors) for _, codes, factors in pieces])
        return rows if origin.rows is None else rows[origin.rows]

    def _moments(self, name: str, calibration: Calibration) -> Moments | None:
        if not (origin := self.origins.of(name)) or not calibration.covers(origin.matrices[0]):
            return None
        moments = calibration.moments(origin.matrices[0])
        return moments if origin.columns is None else moments.of_columns(origin.columns)
