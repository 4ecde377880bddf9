"""Compares parameter files tensor by tensor, as they are stored: a stale checksum does not stop it."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sharktank_like.containers import irpa, safetensors
from sharktank_like.fields import Fields, read_start
from sharktank_like.formats import WeightFormat
from sharktank_like.formats.grouped import TILE
from sharktank_like.progress import progress
from sharktank_like.quantize import reading
from sharktank_like.sources.gguf.reader import read_part
from sharktank_like.sources.parameter_file import read_formats
from sharktank_like.tensor_names import CODES, SCALE, WEIGHT
from sharktank_like.tensors import LazyTensor, TensorType
from tank_runtime.errors import SourceError
from tank_runtime.files.gguf_header import read_metadata

from .settings import compare_settings
from .structure import Difference, without_layer

_CHUNK = 2**22


def compare_parameters(first: Path, second: Path) -> list[Difference]:
    """Tensors whose values differ come first, the furthest apart at the top."""
    (a, a_settings), (b, b_settings) = _read(first), _read(second)
    folded: dict[Hashable, Difference] = {}
    distances: list[tuple[float, Difference]] = []
    for name in a | b:
        if name not in a or name not in b:
            what = f"only in A: {a[name].type}" if name in a else f"only in B: {b[name].type}"
            folded.setdefault((what, without_layer(name)), Difference(what, [])).places.append(name)
            continue
        if a[name].type != b[name].type:
            what = f"{a[name].type} -> {b[name].type}"
            folded.setdefault((what, without_layer(name)), Difference(what, [])).places.append(name)
    alike = [name for name in a if name in b and a[name].type.shape == b[name].type.shape]
    with progress("Comparing tensors", len(alike), "tensor") as bar:
        for name in alike:
            if (gap := _measure(a[name].load(), b[name].load())).count:
                distances.append((gap.relative, Difference(str(gap), [name])))
            bar.update()
    distances.sort(key=lambda each: -each[0])
    return [*compare_settings(a_settings, b_settings), *(entry for _, entry in distances), *folded.values()]


@dataclass
class _Gap:
    total: int
    count: int = 0
    largest: float = 0.0
    #: This many values differ and are not finite on one side.
    not_finite: int = 0
    #: These are the sums of a * a, a * b and (a - b) ** 2, over the values that are finite on both sides.
    aa: float = 0.0
    ab: float = 0.0
    dd: float = 0.0

    @property
    def relative(self) -> float:
        return math.inf if self.not_finite or not self.aa else math.sqrt(self.dd / self.aa)

    def __str__(self) -> str:
        text = f"{self.count:,} of {self.total:,} values differ"
        if self.not_finite:
            return f"{text}, {self.not_finite:,} of them not finite"
        text += f", by up to {self.largest:.3g} (relative error {self.relative:.3g})"
        factor = self.ab / self.aa if self.aa else 1.0
        # B is a multiple of A if almost nothing is left of the difference once that factor is taken out.
        if self.aa and self.dd - (factor - 1) ** 2 * self.aa < 1e-6 * self.dd:
            text += f"; B is A times {factor:.4g}"
        return text


def _measure(first: torch.Tensor, second: torch.Tensor) -> _Gap:
    raw = [tensor.reshape(-1).view(torch.uint8) for tensor in (first, second)]
    if first.dtype == second.dtype and torch.equal(*raw):
        return _Gap(first.numel())
    gap = _Gap(first.numel())
    for chunks in zip(first.reshape(-1).split(_CHUNK), second.reshape(-1).split(_CHUNK), strict=True):
        a, b = (chunk.double() for chunk in chunks)
        differs, finite = (a != b) & ~(a.isnan() & b.isnan()), a.isfinite() & b.isfinite()
        a, b = a.where(finite, 0.0), b.where(finite, 0.0)
        gap.count += int(differs.sum())
        gap.not_finite += int((differs & ~finite).sum())
        gap.largest = max(gap.largest, float((a - b).abs().max()))
        gap.aa += float(a @ a)
        gap.ab += float(a @ b)
        gap.dd += float((a - b) @ (a - b))
    return gap


def _read(path: Path) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    """Returns the tensors, and the settings that the file holds beside them."""
    magic = read_start(path, 4)
    if magic == b"GGUF" or path.suffix == ".gguf":
        return _read_gguf(path)
    container = irpa if magic == irpa.MAGIC or path.suffix == ".irpa" else safetensors
    tensors, settings = container.read(path, checked=False), {}
    for name in [
        name for name, tensor in tensors.items() if name.startswith("__") and tensor.type.dtype == "u8"
    ]:
        data = tensors.pop(name).load().numpy().tobytes()
        try:
            settings[name] = json.loads(data)
        except (ValueError, RecursionError):
            settings[name] = data.decode(errors="backslashreplace")
    # Packed codes are compared as numbers, if the file says what they are.
    with contextlib.suppress(SourceError):
        for name, form in read_formats(Fields(settings.get("__tank__"), str(path)), tensors).items():
            codes = tensors.get(name + CODES)
            if codes and form.is_valid and form.group:
                _join_groups(tensors, name, form)
            elif codes and form.is_valid and codes.type.dtype == "u8" and codes.type.shape[1:]:
                whole = codes.type.shape[-1] % form.stored.planes == 0
                tensors[name + CODES] = codes.map(form.stored.unpack) if whole else codes
    # The recorded rounding errors are left out, as they follow from the matrices.
    return {name: t for name, t in tensors.items() if not name.startswith("__tank__/error/")}, settings


def _join_groups(tensors: dict[str, LazyTensor], name: str, form: WeightFormat) -> None:
    """Puts a matrix's values in the place of its codes and scales, so that any two formats compare."""
    codes, scale = tensors[name + CODES], tensors.get(name + SCALE)
    tiles, words = (*codes.type.shape, 0, 0)[:2]
    shape = (tiles * TILE, words // (TILE * form.grouped.span_words) * form.grouped.span)
    if not (scale and all(shape)) or (codes.type, scale.type) != (
        form.codes_type(*shape),
        form.scale_type(*shape),
    ):
        return

    def load() -> torch.Tensor:
        values = torch.empty(shape)
        for span, rows in reading.chunked(codes.load(), scale.load(), form, shape)(
            reading.rows_in(_CHUNK, shape[1])
        ):
            values[span] = rows
        return values

    del tensors[name + CODES], tensors[name + SCALE]
    tensors[name + WEIGHT] = LazyTensor(TensorType(shape, form.storage), load)


def _read_gguf(path: Path) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    tensors = {
        name: LazyTensor(TensorType(stored.shape, stored.kind.name.lower()), stored.lazy("f32").load)
        for name, stored in read_part(path)[1].items()
    }
    return tensors, read_metadata(path)
