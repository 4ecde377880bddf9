"""A recorded run of the eager model, with all that is needed to check a bundle against it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

from ..bundle.manifest import Compiled
from ..errors import OptionError, SourceError

_KEY = "tank.reference.v1"
T = TypeVar("T")


@dataclass(frozen=True)
class Site:
    """One call of an op. Site `i` has the arrays `i.out`, `i.size` and, if it may skip rounding, `i.wide`."""

    #: A name such as "blk.3.ffn_down".
    name: str
    dtype: str
    tolerance: float
    #: The share of the values that it rounds to `narrow` which are out of range. None if it rounds none.
    saturated: float | None
    #: "fp8" or "f16".
    narrow: str = "fp8"


@dataclass(frozen=True)
class Loss:
    """How far one of the bundle's narrow types moves the logits of the eager model."""

    #: Words such as "the f16 KV cache".
    name: str
    error: float
    tolerance: float
    #: Where the error first passes the tolerance, if it does.
    layer: str | None
    #: The build option that widens it.
    option: str


@dataclass(frozen=True)
class Probe:
    """An entry point of the probe program. After the arguments of `step` it takes the sites `inputs`."""

    name: str
    inputs: tuple[int, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class Outline:
    tokens: tuple[int, ...]
    #: This many are prefilled, and the rest are decoded one at a time.
    prompt_tokens: int
    #: The checksum of the `model.mlir` that the reference belongs to.
    program: str
    sites: tuple[Site, ...]
    #: What the whole program may be off by, in each layer's keys and values, and last in the logits.
    drift_tolerances: tuple[float, ...]
    #: A bundle with portable bodies has no probes.
    probes: tuple[Probe, ...]
    compiled: Compiled
    losses: tuple[Loss, ...] = ()


@dataclass(frozen=True)
class Reference:
    outline: Outline
    #: It holds the sites' arrays; "kv", as `[layers, tokens, values]`; "logits"; and "probes", a VMFB.
    arrays: dict[str, NDArray[Any]]


def write_reference(reference: Reference, path: Path) -> None:
    write_recording(path, _KEY, reference.outline, reference.arrays)


def read_reference(path: Path) -> Reference:
    return Reference(*read_recording(path, _KEY, Outline, "tank verify"))


def write_recording(path: Path, key: str, outline: Any, arrays: dict[str, NDArray[Any]]) -> None:
    text = msgspec.json.encode(outline).decode()
    metadata = {key: text, "xxh3": _checksum(text, arrays)}
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    write_whole(path, safetensors.numpy.save(contiguous, metadata))


def read_recording(path: Path, key: str, kind: type[T], command: str) -> tuple[T, dict[str, NDArray[Any]]]:
    """The outline, as `kind`, and the arrays of a file that `command` recorded."""
    try:
        with safetensors.safe_open(path, framework="np") as file:
            metadata = file.metadata() or {}
            if key in metadata:
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                if metadata.get("xxh3") == _checksum(metadata[key], arrays):
                    return msgspec.json.decode(metadata[key], type=kind), arrays
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (safetensors.SafetensorError, msgspec.MsgspecError):
        pass
    raise SourceError(f"{path} is damaged, or is not a reference. Make one with `{command} --record`.")


def write_whole(path: Path, data: bytes) -> None:
    """Replaces `path` in one step."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OptionError(f"Cannot write {path}: {error.strerror}.") from None


def _checksum(outline: str, arrays: dict[str, NDArray[Any]]) -> str:
    digest = xxhash.xxh3_64(outline.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
