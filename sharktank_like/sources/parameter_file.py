"""Our own parameter files: a checkpoint's tensors, with its description and assets as entries of bytes."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from pathlib import Path

import numpy as np
import torch

from tank_runtime.bundle.file_names import ASSETS, PARAMETERS, TOWER_PREFIX
from tank_runtime.bundle.folder import holds_bundle, read_manifest
from tank_runtime.bundle.sampling import SamplingDefaults
from tank_runtime.errors import BundleError, SourceError
from tank_runtime.files.textfiles import LARGEST_TEXT

from ..containers import irpa, safetensors
from ..fields import Fields, read_start
from ..formats import WeightFormat
from ..model.checkpoint import Checkpoint
from ..model.config import ModelConfig
from ..model.tower import Tower
from ..progress import progress
from ..tensors import LazyTensor, TensorType
from . import sharktank
from .migrations import version_1
from .saved_config import read_saved_config, read_saved_tower
from .towers import checked

FORMAT_VERSION = 3
#: `write` picks its container from these, by the file's suffix.
WRITERS = {".irpa": irpa.write, ".safetensors": safetensors.write}
_DESCRIPTION, _ASSET, _ERROR = "__tank__", "__tank__/", "__tank__/error/"
_ERROR_TYPES = (TensorType((1,), "f32"), TensorType((2,), "f32"))


def matches(path: Path) -> bool:
    if path.is_dir():
        return holds_bundle(path)
    return path.suffix.lower() in (".irpa", ".safetensors") or read_start(path, 4) == irpa.MAGIC


def read(path: Path) -> Checkpoint:
    """Reads a parameter file of ours or of sharktank, or that of a bundle."""
    if path.is_dir():
        path = _weights_of_bundle(path)
    is_irpa = path.suffix.lower() == ".irpa" or read_start(path, 4) == irpa.MAGIC
    tensors = irpa.read(path) if is_irpa else safetensors.read(path)
    if sharktank.wrote(tensors):
        return sharktank.read(tensors, str(path))
    if _DESCRIPTION not in tensors:
        raise SourceError(
            f"{path} does not describe its model, so neither `tank convert` nor sharktank wrote it. "
            "If it is part of a checkpoint, give the checkpoint's folder."
        )
    fields = Fields.from_json(_take_bytes(tensors, _DESCRIPTION, path), str(path))
    if (version := fields.get("format_version", int)) > FORMAT_VERSION:
        raise SourceError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade tank."
        )
    assets = {
        name: _take_bytes(tensors, _ASSET + name, path)
        for name in fields.get("assets", tuple[str, ...])
        if name in ASSETS
    }
    errors = {
        name.removeprefix(_ERROR): tensors.pop(name)
        for name in list(tensors)
        if name.startswith(_ERROR) and tensors[name].type in _ERROR_TYPES
    }
    config = read_saved_config(fields.table("config"))
    tower = _take_tower(fields, config, tensors, path) if "tower" in fields else None
    checkpoint = Checkpoint(
        config,
        tensors,
        read_formats(fields, tensors),
        assets=assets,
        dtype=fields.get("dtype", str),
        kv_fp8=fields.get("kv_fp8", str, None),
        errors=errors,
        sampling=fields.get("sampling", SamplingDefaults | None, SamplingDefaults()),
        tower=tower,
    )
    fields.refuse_unread()
    checkpoint.check(str(path))
    return checkpoint


def _take_tower(fields: Fields, text: ModelConfig, tensors: dict[str, LazyTensor], path: Path) -> Tower:
    config = read_saved_tower(fields.table("tower"), text)
    names = [name for name in tensors if name.startswith(TOWER_PREFIX)]
    own = {name.removeprefix(TOWER_PREFIX): tensors.pop(name) for name in names}
    return Tower(config, checked(config, own, str(path)), fields.table("processor").values)


def read_formats(description: Fields, tensors: dict[str, LazyTensor]) -> dict[str, WeightFormat]:
    """Returns the format of each quantized matrix. `tank diff` needs only this part of a description."""
    if description.get("format_version", int) == 1:
        return version_1.weight_formats(description, tensors)
    table = description.table("formats")
    return {name: table.get(name, WeightFormat) for name in table.values}


def write(checkpoint: Checkpoint, path: Path) -> None:
    """Streams `checkpoint` into the container that the suffix of `path` names."""
    description = {
        "format_version": FORMAT_VERSION,
        "config": dataclasses.asdict(checkpoint.config),
        "dtype": checkpoint.dtype,
        "formats": {name: dataclasses.asdict(form) for name, form in checkpoint.formats.items()},
        "kv_fp8": checkpoint.kv_fp8,
        "assets": sorted(checkpoint.assets),
        "sampling": checkpoint.sampling.as_options(),
    }
    if tower := checkpoint.tower:
        description |= {"tower": dataclasses.asdict(tower.config), "processor": tower.processor}
    entries = {_DESCRIPTION: _as_tensor(json.dumps(description).encode())}
    entries |= {_ASSET + name: _as_tensor(data) for name, data in sorted(checkpoint.assets.items())}
    entries |= checkpoint.tensors
    entries |= {TOWER_PREFIX + name: tensor for name, tensor in (tower.tensors if tower else {}).items()}
    # The errors come last, as each is measured while its matrix is rounded.
    entries |= {_ERROR + name: error for name, error in checkpoint.errors.items()}
    with progress("Writing weights", sum(entry.type.nbytes for entry in entries.values()), "B") as bar:
        WRITERS[path.suffix.lower()](path, entries, bar.update)


def _weights_of_bundle(bundle: Path) -> Path:
    present = (bundle / PARAMETERS).exists()
    # The weights describe themselves, so a bundle whose manifest is damaged can still be built again.
    with contextlib.suppress(BundleError):
        present &= PARAMETERS in read_manifest(bundle).files
    if not present:
        raise SourceError(f"The bundle {bundle} has no {PARAMETERS}. Use the source that it was built from.")
    return bundle / PARAMETERS


def _as_tensor(data: bytes) -> LazyTensor:
    return LazyTensor(TensorType((len(data),), "u8"), lambda: torch.tensor(np.frombuffer(data, np.uint8)))


def _take_bytes(tensors: dict[str, LazyTensor], name: str, path: Path) -> bytes:
    entry = tensors.pop(name, None)
    if entry is None or entry.type.dtype != "u8" or entry.type.nbytes > LARGEST_TEXT:
        raise SourceError(f"{path}: the entry {name} is missing or damaged. Copy or convert it again.")
    return entry.load().numpy().tobytes()
