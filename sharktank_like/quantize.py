"""Changes how a checkpoint stores its weights. Each function returns a new checkpoint and loads nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from tank_runtime.errors import OptionError, SourceError

from .checkpoint import Checkpoint, LazyTensor
from .config import CODES, GROUPS, INPUT_SCALE, KV_SCALE, SCALE, WEIGHT
from .formats import WeightFormat, pack_fp6, saturate, scale_for
from .tensors import DTYPES, FP8, WIDE, TensorType

#: The values of `--quant`. The storage "fp8" stands for fn or fnuz.
SCHEMES = {
    "fp8": WeightFormat("fp8", "row", activations="dynamic"),
    "fp8-static": WeightFormat("fp8", "tensor", activations="static"),
    "fp8-pow2": WeightFormat("fp8", "row", activations="pow2"),
    "fp8-weight": WeightFormat("fp8", "row"),
    "fp6": WeightFormat("fp6", "row"),
}
#: Calibrated scales leave room for values this many times the largest that was seen.
HEADROOM = 2.0
#: Matrices are widened to f32 about this many elements at a time.
_CHUNK = 2**20

#: What `calibrate.measure_ranges` gives. None for a checkpoint without weights.
Ranges = Mapping[str, float] | None


def quantize_blocks(checkpoint: Checkpoint, scheme: str, fp8: str, ranges: Ranges = None) -> Checkpoint:
    """Stores the blocks' linears as `scheme` says. Static scales, the KV scale too, come from `ranges`."""
    form = SCHEMES[scheme]
    if form.storage == "fp8":
        form = replace(form, storage=fp8)
    names = [name for name in checkpoint.config.matrices() if name.startswith("blk.")]
    static = form.activations == "static"
    result = replace(_store(checkpoint, names, form), activations="wide" if static else form.activations)
    if not static:
        return result
    scales = {
        f"blk.{layer}.{name}{INPUT_SCALE}": _calibrated(ranges, f"blk.{layer}.{group}", fp8)
        for layer in range(checkpoint.config.layers)
        for group, members in GROUPS.items()
        for name in members
    }
    return add_kv_scales(_with(result, result.tensors | scales), fp8, ranges)


def quantize_head(checkpoint: Checkpoint, fp8: str) -> Checkpoint:
    """Stores the embedding and the output head in fp8, with a scale for each row."""
    return _store(checkpoint, {"token_embd", checkpoint.config.head_name}, WeightFormat(fp8, "row"))


def add_kv_scales(checkpoint: Checkpoint, fp8: str, ranges: Ranges) -> Checkpoint:
    blocks = (f"blk.{layer}" for layer in range(checkpoint.config.layers))
    scales = {blk + KV_SCALE: _calibrated(ranges, blk, fp8) for blk in blocks}
    return _with(checkpoint, checkpoint.tensors | scales)


def drop_kv_scales(checkpoint: Checkpoint) -> Checkpoint:
    return _with(checkpoint, {k: v for k, v in checkpoint.tensors.items() if not k.endswith(KV_SCALE)})


def dequantize(checkpoint: Checkpoint, dtype: str) -> Checkpoint:
    """Widens every quantized matrix to `dtype`."""
    names = [name for name in checkpoint.config.matrices() if name + CODES in checkpoint.tensors]
    return replace(_store(checkpoint, names, WeightFormat(dtype)), activations="wide", block=None)


def cast(checkpoint: Checkpoint, dtype: str) -> Checkpoint:
    """Stores unquantized matrices, norms and biases as `dtype`."""
    tensors = dict(checkpoint.tensors)
    for name in checkpoint.config.plain_shapes().keys() & tensors.keys():
        if tensors[name].type.dtype != dtype:
            tensors[name] = tensors[name].map(functools.partial(_narrowed, name=name, dtype=dtype), dtype)
    return replace(checkpoint, tensors=tensors, dtype=dtype)


def convert_fp8(checkpoint: Checkpoint, fp8: str) -> Checkpoint:
    """Brings every fp8 matrix into the format `fp8`.

    A byte means half as much in fnuz as in fn, so fn becomes fnuz without loss, by doubling the scales. The
    other way the scales stay and the values are cast, which rounds those below 2**-6 to a step of 2**-9.
    """
    tensors = dict(checkpoint.tensors)
    other = [k.removesuffix(CODES) for k, v in tensors.items() if v.type.dtype in FP8 and v.type.dtype != fp8]
    for name in other:
        tensors[name + CODES] = tensors[name + CODES].map(_to_fnuz if fp8 == "fp8_fnuz" else _to_fn, fp8)
    if other and fp8 == "fp8_fnuz":
        scales = [name + suffix for name in other for suffix in (SCALE, INPUT_SCALE)]
        for name in tensors.keys() & {*scales, *(name for name in tensors if name.endswith(KV_SCALE))}:
            tensors[name] = tensors[name].map(lambda scale: scale * 2)
    return replace(checkpoint, tensors=tensors)


def _to_fnuz(codes: Tensor) -> Tensor:
    raw = codes.view(torch.uint8)
    # 0x80 is negative zero in fn and NaN in fnuz. fn's own NaNs must not turn into numbers.
    return raw.masked_fill(raw == 0x80, 0).masked_fill_((raw & 0x7F) == 0x7F, 0x80).view(DTYPES["fp8_fnuz"])


def _to_fn(codes: Tensor) -> Tensor:
    return codes.to(torch.bfloat16).to(DTYPES["fp8_fn"])


def _store(checkpoint: Checkpoint, names: Iterable[str], form: WeightFormat) -> Checkpoint:
    """Stores the matrices `names` in `form`, whatever their present format."""
    tensors, shapes = dict(checkpoint.tensors), checkpoint.config.matrices()
    # Codes and their scales are computed together, and asked for one after the other.
    encode = functools.lru_cache(maxsize=1)(functools.partial(_encode, checkpoint, form))

    def part(name: str, index: int) -> Callable[[], Tensor]:
        return lambda: encode(name)[index]

    for name in names:
        outputs, inputs = shapes[name]
        if form.storage == "fp6" and inputs % 4:
            raise OptionError(f"--quant fp6 packs inputs in fours, and {name} has {inputs}. Use fp8-weight.")
        for suffix in (WEIGHT, CODES, SCALE, INPUT_SCALE):
            tensors.pop(name + suffix, None)
        if form.storage in WIDE:
            load = functools.partial(_widened, checkpoint, name, form.storage)
            tensors[name + WEIGHT] = LazyTensor(form.codes_type(outputs, inputs), load)
        else:
            tensors[name + CODES] = LazyTensor(form.codes_type(outputs, inputs), part(name, 0))
            tensors[name + SCALE] = LazyTensor(form.scale_type(outputs, inputs), part(name, 1))
    return _with(checkpoint, tensors)


def _encode(checkpoint: Checkpoint, form: WeightFormat, name: str) -> tuple[Tensor, Tensor]:
    """The codes and scales of one matrix, by rounding to nearest."""
    chunks = _chunked(checkpoint, name)
    amax = torch.cat([rows.abs().amax(1, keepdim=True) for _, rows in chunks()])
    if not amax.isfinite().all():
        raise SourceError(f"{name}{WEIGHT} holds NaN or infinity, so the checkpoint is damaged.")
    scale = scale_for(amax if form.scaling == "row" else amax.max(), form.storage, form.activations == "pow2")
    if form.storage == "fp6":
        # Small f16 values are coarse. One step up keeps the row's largest weight in range.
        scale = _narrowed(torch.where(scale < 2.0**-14, scale + 2.0**-24, scale), name + SCALE, "f16")
    kind = form.codes_type(*checkpoint.config.matrices()[name])
    codes, divisors = torch.empty(kind.shape, dtype=DTYPES[kind.dtype]), scale.float().expand_as(amax)
    for span, rows in chunks():
        scaled = rows / divisors[span]
        codes[span] = pack_fp6(scaled) if form.storage == "fp6" else saturate(scaled, form.storage)
    return codes, scale


def _widened(checkpoint: Checkpoint, name: str, dtype: str) -> Tensor:
    matrix = torch.empty(checkpoint.config.matrices()[name], dtype=DTYPES[dtype])
    for span, rows in _chunked(checkpoint, name)():
        matrix[span] = _narrowed(rows, name + WEIGHT, dtype)
    return matrix


def _chunked(checkpoint: Checkpoint, name: str) -> Callable[[], Iterator[tuple[slice, Tensor]]]:
    """Loads a matrix, and returns a function that goes through its values in f32, some rows at a time."""
    form, tensors = checkpoint.weight_format(name), checkpoint.tensors
    codes = tensors[name + (WEIGHT if form.scaling == "none" else CODES)].load()
    scale = None if form.scaling == "none" else tensors[name + SCALE].load()
    height = form.block[0] if form.block else 1
    step = max(1, _CHUNK // (codes.shape[1] * height))

    def chunks() -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, -(-len(codes) // height), step):
            span = slice(start * height, (start + step) * height)
            own = scale[start : start + step] if scale is not None and scale.ndim else scale
            yield span, form.dequantize(codes[span], own)

    return chunks


def _narrowed(values: Tensor, name: str, dtype: str) -> Tensor:
    result = values.to(DTYPES[dtype])
    if dtype == "f16" and result.isinf().any():
        raise OptionError(f"{name} has values too large for f16. Use --dtype bf16 or f32.")
    return result


def _calibrated(ranges: Ranges, key: str, fp8: str) -> LazyTensor:
    def load() -> Tensor:
        if ranges is None:
            raise SourceError(f"{key} has no calibrated scale, as its source has no weights.")
        return scale_for(torch.tensor(ranges[key] * HEADROOM), fp8)

    return LazyTensor(TensorType((), "f32"), load)


def _with(checkpoint: Checkpoint, tensors: Mapping[str, LazyTensor]) -> Checkpoint:
    """Puts the tensors in their order of use, so that a forward pass reads a file from start to end."""

    def place(name: str) -> int:
        if name.startswith("blk."):
            return int(name.split(".")[1])
        return -1 if name.startswith("token_embd") else checkpoint.config.layers

    return replace(checkpoint, tensors={name: tensors[name] for name in sorted(tensors, key=place)})
