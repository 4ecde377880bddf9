"""Loads a bundle's program with its parameters: those of `params.irpa`, or seeded ones for benchmarks."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import iree.runtime as rt

from ..bundle import sizing
from ..bundle.file_names import HEAD_PARAMETERS, HEAD_VMFB, PARAMETERS, VMFB
from ..bundle.manifest import Manifest, Parameter
from ..errors import BundleError
from ..files.textfiles import refuse_lfs_pointer
from .hal import Guard
from .program import Program, check_hardware
from .seeded import seeded_weights
from .snapshot import snapshot


def load_program(
    folder: Path, manifest: Manifest, threads: int | None = None, seed: int | None = None
) -> Program:
    compiled = manifest.compiled
    if compiled is None:
        raise BundleError(f"{folder} is not compiled yet. Run `tank compile {folder}`.")
    check_hardware(compiled, folder)
    need = manifest.weight_bytes
    # A CPU maps the file, but weights that do not stay in memory would be read again for every token.
    advice = "Use a larger device, or build with --quant fp8 or int4."
    sizing.require_memory(f"The model in {folder}", need, compiled.runs_on.free_bytes(), advice)
    guards: list[Guard] = []
    if seed is not None or not manifest.parameters:
        index = index_of({} if seed is None else seeded_weights(manifest.parameters, seed))
    elif PARAMETERS not in manifest.files and (folder / PARAMETERS).exists():
        raise BundleError(f"The manifest does not list {folder / PARAMETERS}. Build a bundle from that file.")
    else:
        index = read_index(
            folder / PARAMETERS, manifest.parameters, None if compiled.runs_on.is_gpu else guards
        )
    program = Program(folder / VMFB, compiled, index, threads, scheduled=manifest.module is not None)
    program.device.guards += guards
    fill_parameters(program, index)
    return program


def load_draft_head(folder: Path, manifest: Manifest, target: Program, seed: int | None = None) -> Program:
    """Loads a draft head onto the device of `target`, whose parameters it may borrow."""
    head, compiled = manifest.head, manifest.compiled
    assert head and compiled
    own = {name: parameter for name, parameter in head.parameters.items() if name not in head.borrowed}
    need = sum(parameter.nbytes for parameter in head.parameters.values())
    sizing.require_memory(
        f"The head in {folder}", need, compiled.runs_on.free_bytes(), "Use a larger device."
    )
    if seed is None:
        stored = read_index(
            folder / HEAD_PARAMETERS, own, None if compiled.runs_on.is_gpu else target.device.guards
        )
    else:
        stored = index_of(seeded_weights(own, seed))
    lent = ((name, entry) for name, entry in target.parameters.items() if name in head.borrowed)
    index = index_of({name: entry.file_view for name, entry in (*stored.items(), *lent)})
    program = Program(folder / HEAD_VMFB, compiled, index, target.device.threads)
    program.lenders = stored, target
    fill_parameters(program, index)
    return program


def fill_parameters(program: Program, index: Any) -> None:
    """Copies the parameters to the device now, if the program has an allocation for them.

    An entry point would do so on its first call, more slowly. Recorded steps would not.
    """
    if reflection := program.reflection("tank.parameters"):
        entries = dict(index.items())
        pieces = [(at, entries[name].file_view) for name, at in json.loads(reflection["offsets"]).items()]
        program.device.fill(program.call("tank.parameters").get_as_object(0, rt.HalBuffer), pieces)


def index_of(buffers: Mapping[str, Any]) -> Any:
    index = rt.ParameterIndex()
    for name, raw in buffers.items():
        index.add_buffer(name, raw)
    return index


def read_index(path: Path, parameters: Mapping[str, Parameter], guards: list[Guard] | None = None) -> Any:
    """A program that goes on reading them in place gives `guards`, and gets a snapshot with its check."""
    if not path.exists():
        raise BundleError(
            f"{path.parent} has no weights. Build it from a checkpoint, or time it with --random-weights."
        )
    refuse_lfs_pointer(path, BundleError)
    index = rt.ParameterIndex()
    try:
        if guards is not None and path.stat().st_size:
            guards.append((memory := snapshot(path)).check)
            index.load_from_file_handle(rt.FileHandle.wrap_memory(memory), "irpa")
        else:
            with path.open("rb") as file:
                # IREE takes only UTF-8, and a name that was written in another encoding is not printable.
                spelled = str(path) if str(path).isprintable() else f"/dev/fd/{file.fileno()}"
                index.load(spelled, format="irpa")
        sizes = {name: entry.length for name, entry in index.items()}
    except (RuntimeError, ValueError, IndexError):
        raise BundleError(f"{path} is damaged. Copy the bundle again, or rebuild it.") from None
    for name, parameter in parameters.items():
        if sizes.get(name) != parameter.nbytes:
            raise BundleError(
                f"{path} lacks the tensor {name} of {parameter.nbytes} bytes that the program reads."
            )
    return index
