"""A bundle's parameters as the device will read them, whether or not they match their checksums."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..bundle.file_names import PARAMETERS
from ..bundle.folder import file_sum
from ..bundle.manifest import Manifest
from ..device.parameter_index import read_index


def raw_parameters(folder: Path, manifest: Manifest) -> dict[str, NDArray[np.uint8]]:
    """The bytes of each parameter, mapped."""
    buffers = read_index(folder / PARAMETERS, manifest.parameters).buffers
    return {name: np.frombuffer(buffers[name], np.uint8) for name in manifest.parameters}


def stored_checksums(folder: Path, manifest: Manifest) -> dict[str, str]:
    """The checksums that the parameter file gives for its own tensors."""
    entries = dict(read_index(folder / PARAMETERS, manifest.parameters).items())
    found = {
        name: re.search(rb'"xxh3": ?"(\w+)"', bytes(entries[name].metadata)) for name in manifest.parameters
    }
    return {name: match[1].decode() for name, match in found.items() if match}


def changed_parameters(folder: Path, manifest: Manifest) -> list[str]:
    """The parameters that differ from the build's, even if a tool has renewed the file's own checksums."""
    built = stored_checksums(folder, manifest) | manifest.parameter_checksums
    raw = raw_parameters(folder, manifest)
    return [name for name in raw if name in built and built[name] != xxhash.xxh3_64_hexdigest(raw[name].data)]


def edited_files(folder: Path, manifest: Manifest) -> list[str]:
    """The files that are present, and are not what the build wrote."""
    present = (name for name in manifest.files if (folder / name).is_file())
    return [name for name in present if file_sum(folder / name) != manifest.files[name]]
