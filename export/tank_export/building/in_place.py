"""Allows a bundle to be built onto itself only if the new one holds all that the old one did."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import torch

from sharktank_like import quantize
from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.sources import parameter_file
from sharktank_like.sources.source import Source
from sharktank_like.tensor_names import INPUT_SCALE, KV_SCALE
from tank_runtime.bundle.file_names import PARAMETERS
from tank_runtime.bundle.outputs import is_same_file
from tank_runtime.errors import OptionError

from ..disk.bundle_folder import refuse_replacing, replaced_inputs


def is_in_place(source: Source, output: Path, inputs: Collection[Path]) -> bool:
    """Returns whether the source is the bundle `output`, or its weights. Refuses to replace other inputs."""
    weights = source.path / PARAMETERS if source.is_bundle else source.path
    in_place = any(is_same_file(file, weights) for file in replaced_inputs(output, inputs))
    refuse_replacing(output, set(inputs) - set(source.files()) if in_place else inputs)
    return in_place


def holds_tower(bundle: Path) -> bool:
    return parameter_file.read(bundle / PARAMETERS).tower is not None


def refuse_lost_weights(output: Path, before: Checkpoint, after: Checkpoint) -> None:
    """Compares the values, and stops at the first tensor that the build would change."""
    if before.tower and (after.tower is None or after.tower.tensors != before.tower.tensors):
        raise loss_error(output, "the present values of its tower")
    for name in before.tensors:
        if name.endswith((INPUT_SCALE, KV_SCALE)) and name not in after.tensors:
            raise loss_error(output, f"the calibrated scale {name}")
    if all(after.tensors.get(name) is tensor for name, tensor in before.tensors.items()):
        return
    old, new = (quantize.dequantize(checkpoint, "f32").tensors for checkpoint in (before, after))
    for name in before.config.tensor_shapes():
        if old[name] is not new[name] and not torch.equal(old[name].load().float(), new[name].load().float()):
            raise loss_error(output, f"the present values of {name}")


def loss_error(output: Path, lost: str) -> OptionError:
    return OptionError(
        f"{output} is the source too, and this build would lose {lost}. Choose another output."
    )
