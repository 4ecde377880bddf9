"""The weights of the eager model that a bundle is checked against: its own, or its source's."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sharktank_like.layers import Projection
from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.sources.opening import open_source
from sharktank_like.tensor_names import INPUT_SCALE
from sharktank_like.tensors import DTYPES, LazyTensor, TensorType
from tank_runtime.bundle.manifest import Manifest
from tank_runtime.errors import OptionError, SourceError
from tank_runtime.verify.parameters import raw_parameters

from ..building.options import parse_options
from ..building.plan import make_plan


def own_weights(folder: Path, manifest: Manifest, used: Collection[str]) -> Checkpoint:
    """Returns the bundle's tensors as they are now, even if edited. `used` names those its program reads."""
    raw = raw_parameters(folder, manifest)
    try:
        checkpoint = open_source(folder)
    except SourceError as error:
        raise SourceError(f"{error} Or verify it --against its source.") from None
    tensors = {
        name: LazyTensor(tensor.type, functools.partial(_load, raw[name], tensor.type))
        for name, tensor in checkpoint.tensors.items()
    }
    # Matrices that share a kernel read the first one's input scale. An edit must not separate them here.
    for projection in checkpoint.config.network.each(Projection):
        first, *others = (matrix.name + INPUT_SCALE for matrix in projection.matrices)
        tensors |= {name: tensors[first] for name in others if name in tensors and name not in used}
    return replace(checkpoint, tensors=tensors)


def source_weights(source: str, manifest: Manifest, repeated: Mapping[str, Any]) -> list[Checkpoint]:
    """Converts `source` as the build did. If --dtype changed the weights, also returns them without that."""
    built = manifest.options
    if "merge_lora" in built and not repeated.get("merge_lora"):
        raise OptionError(
            f"The bundle has the adapter {built['merge_lora']} merged in. Give --merge-lora too."
        )
    options: dict[str, Any] = {
        name: built.get(name)
        for name in (
            "target",
            "quant",
            "head_quant",
            "group_size",
            "fp8_format",
            "keep_unquantized",
            "model_impl",
        )
    }
    options |= {"kv_dtype": built["kv_dtype"] if built["kv_dtype"] == "fp8" else None, **repeated}
    wanted = {name: TensorType(each.shape, each.dtype) for name, each in manifest.parameters.items()}
    # The manifest does not say whether its dtype was asked for, which converts the weights too.
    tried: list[Checkpoint] = []
    for dtype in (None, built["dtype"]):
        checkpoint = make_plan(source, parse_options(options | {"dtype": dtype}), compiled=True).checkpoint
        if not checkpoint.has_weights:
            raise SourceError(f"{source} is a preset, and has no weights to compare against.")
        found = {name: tensor.type for name, tensor in checkpoint.tensors.items()}
        if found == wanted:
            return [checkpoint, *tried]
        tried.append(checkpoint)
    name = next(name for name in wanted | found if wanted.get(name) != found.get(name))
    raise SourceError(
        f"The bundle was not built from {source}: {name} is {wanted.get(name, 'absent')} in the bundle, and "
        f"would be {found.get(name, 'absent')}."
    )


def _load(raw: NDArray[np.uint8], kind: TensorType) -> torch.Tensor:
    return torch.from_numpy(np.array(raw)).view(DTYPES[kind.dtype]).reshape(kind.shape)
