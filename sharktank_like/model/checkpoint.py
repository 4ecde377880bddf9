"""A model's shape, tensors and text files under our own names, whatever file they came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tank_runtime.bundle.sampling import SamplingDefaults
from tank_runtime.errors import SourceError

from ..formats import WeightFormat
from ..layers import Layer
from ..tensor_names import CODES, INPUT_SCALE, KV_SCALE, ORDER, SCALE, WEIGHT
from ..tensors import FP8, UNQUANTIZED, LazyTensor, TensorType
from .config import ModelConfig
from .tower import Tower

#: This maps each tensor's name to its shape and the dtypes that it may have.
Expected = dict[str, tuple[tuple[int, ...], tuple[str, ...]]]


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    tensors: dict[str, LazyTensor]
    #: Only quantized matrices, which have codes and scales, are listed here.
    formats: dict[str, WeightFormat] = field(default_factory=dict)
    #: These are the files of the tokenizer and of pooling, by their names in a bundle.
    assets: dict[str, bytes] = field(default_factory=dict)
    #: A preset has no weights. Its tensors have types, but cannot be loaded.
    has_weights: bool = True
    #: The model is meant to run in this unquantized type.
    dtype: str = "f32"
    #: A preset brings build options, which the user's own override.
    options: dict[str, Any] = field(default_factory=dict)
    #: The KV scales were made for the range of this fp8 format. If it is None, that is the weights' format.
    kv_fp8: str | None = None
    #: Each matrix that tank rounded has the relative error of its weights and, if calibrated, of its outputs.
    errors: dict[str, LazyTensor] = field(default_factory=dict)
    #: The source has no RoPE base, and `config` holds the one that its own tool would assume.
    assumed_theta: bool = False
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)
    #: A model that reads pictures has this. Its tensors are apart, so that nothing quantizes them.
    tower: Tower | None = None

    @property
    def fp8_dtype(self) -> str | None:
        """The format of the fp8 weights, if there are any."""
        return next((tensor.type.dtype for tensor in self.tensors.values() if tensor.type.dtype in FP8), None)

    @property
    def nbytes(self) -> int:
        towers = self.tower.tensors.values() if self.tower else ()
        return sum(tensor.type.nbytes for tensor in (*self.tensors.values(), *towers))

    @property
    def has_kv_scales(self) -> bool:
        return any(name.endswith(KV_SCALE) for name in self.tensors)

    def with_tensors(self, tensors: Mapping[str, LazyTensor]) -> Checkpoint:
        """Puts `tensors` in their order of use, so that a forward pass reads a file from start to end."""

        def place(name: str) -> int:
            if name.startswith("blk."):
                return int(name.split(".")[1])
            # A tied table that is calibrated as the LM head can be rounded only after all the blocks.
            error = self.errors.get(name.partition(".")[0])
            calibrated = error is not None and error.type.shape == (2,)
            return -1 if name.startswith("token_embd") and not calibrated else self.config.layers

        return replace(self, tensors={name: tensors[name] for name in sorted(tensors, key=place)})

    def quantization_errors(self) -> dict[str, dict[str, float]]:
        """Returns `errors` as numbers. A matrix that has not been rounded yet is rounded now."""
        return {
            name: dict(zip(("weight_error", "output_error"), error.load().tolist(), strict=False))
            for name, error in self.errors.items()
        }

    def weight_format(self, name: str) -> WeightFormat:
        return self.formats.get(name) or WeightFormat(self.tensors[name + WEIGHT].type.dtype)

    def check(self, where: str) -> None:
        """Refuses a checkpoint whose tensors are not exactly those that the model reads."""
        self.config.check(where)
        if self.dtype not in UNQUANTIZED:
            raise SourceError(f"{where}: the dtype {self.dtype!r} is unknown.")
        if self.kv_fp8 not in (None, *FP8):
            raise SourceError(f"{where}: the KV scales are for the unknown format {self.kv_fp8!r}.")
        for name, form in self.formats.items():
            shape = self.config.matrices().get(name)
            stored = form.is_valid and form.scaling != "none" and form.activations != "int8"
            stored = stored and not (form.reordered and name in self.config.embedding_tables)
            if not (shape and stored) or shape[1] % form.input_multiple:
                raise SourceError(f"{where}: {name} cannot be stored as {form}.")
            if (experts := self.config.stacks.get(name)) and not form.can_stack(shape[0] // experts):
                raise SourceError(
                    f"{where}: {name} cannot hold experts of {shape[0] // experts} rows as {form}."
                )
        for layer in self.config.network.each(Layer):
            if problem := next(layer.problems(self.tensors), None):
                raise SourceError(f"{where}: {problem}.")
        expected: Expected = {
            n: (shape, UNQUANTIZED) for n, shape in self.config.tensor_shapes().items() if len(shape) == 1
        }
        for name, shape in self.config.matrices().items():
            expected |= self._expected_matrix(name, shape)
        if self.has_kv_scales:
            pair = any(t.type.shape == (2,) for name, t in self.tensors.items() if name.endswith(KV_SCALE))
            for block in self.config.network.cached_layers:
                expected[f"blk.{block}{KV_SCALE}"] = ((2,) if pair else (), ("f32",))
        check_tensors(self.tensors, expected, where)
        for name in (name for name in expected if name.endswith(ORDER)):
            order = self.tensors[name].load().view(self.config.stacks.get(name.removesuffix(ORDER), 1), -1)
            if (order.sort().values != torch.arange(order.shape[1])).any():
                raise SourceError(f"{where} is damaged: {name} does not name each input once.")

    def _expected_matrix(self, name: str, shape: tuple[int, int]) -> Expected:
        if (form := self.formats.get(name)) is None:
            return {name + WEIGHT: (shape, UNQUANTIZED)}
        if name in self.config.embedding_tables and not form.group:
            form = WeightFormat(self.fp8_dtype or FP8[0], "row")
        types = {name + CODES: form.codes_type(*shape), name + SCALE: form.scale_type(*shape)}
        if form.activations == "static":
            types[name + INPUT_SCALE] = TensorType((), "f32")
        if form.reordered:
            types[name + ORDER] = TensorType((self.config.stacks.get(name, 1) * shape[1],), "i32")
        return {key: (kind.shape, (kind.dtype,)) for key, kind in types.items()}


def implied_formats(
    tensors: Mapping[str, LazyTensor], activations: str = "wide", block: tuple[int, int] | None = None
) -> dict[str, WeightFormat]:
    """Infers the formats of fp8 matrices from their scales, for a source that does not state them.

    `activations` says how the blocks' linears round their inputs, unless they have a static scale.
    """
    formats = {}
    for name in (key.removesuffix(CODES) for key in tensors if key.endswith(CODES)):
        codes, scale = tensors[name + CODES].type, tensors.get(name + SCALE)
        scaling = {(): "tensor", (*codes.shape[:1], 1): "row"}.get(scale.type.shape if scale else ())
        rounding = (
            "static" if name + INPUT_SCALE in tensors else activations if name.startswith("blk.") else "wide"
        )
        if codes.dtype in FP8 and block and not scaling:
            formats[name] = WeightFormat(codes.dtype, "block", block, rounding)
        elif codes.dtype in FP8:
            formats[name] = WeightFormat(codes.dtype, scaling or "tensor", None, rounding)
    return formats


def check_tensors(found: Mapping[str, LazyTensor], expected: Expected, where: str) -> None:
    """Names the tensors that are missing, unused or of the wrong type."""
    missing = [name for name in expected if name not in found]
    unused = [name for name in found if name not in expected]
    if missing or unused:
        problems = [f"lacks {_some(missing)}"] if missing else []
        problems += [f"has {_some(unused)}, which the model would not use"] if unused else []
        raise SourceError(f"{where} {' and '.join(problems)}. Check that its config belongs to its weights.")
    for name, (shape, dtypes) in expected.items():
        if found[name].type.shape != shape or found[name].type.dtype not in dtypes:
            wanted = f"the shape {list(shape)} in {' or '.join(dtypes)}"
            raise SourceError(f"{where}: {name} is {found[name].type}, but the config calls for {wanted}.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")
