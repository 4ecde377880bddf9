"""Loads a bundle's program with its parameters: those of `params.irpa`, or seeded ones for benchmarks."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import iree.runtime as rt

from ..bundle import sizing
from ..bundle.file_names import HEAD_PARAMETERS, HEAD_VMFB, PARAMETERS, VMFB
from ..bundle.manifest import Compiled, Manifest
from ..errors import BundleError
from ..machine.driver import Driver
from .hal import CHUNK_BYTES, Device, Guard, Piece
from .parameter_index import Index, index_of, read_index
from .program import Program, check_hardware, read_reflection
from .seeded import aligned, seeded_chunks, seeded_weights


class Weights:
    """The bytes of a bundle's parameters. The stages of one process share it, and so one view of the file."""

    def __init__(self, folder: Path, manifest: Manifest, seed: int | None, in_place: bool) -> None:
        """`in_place` says that a CPU will go on reading them where they are."""
        self._parameters, self._seed = manifest.all_parameters, seed
        self.guards: list[Guard] = []
        self._known: dict[str, Any] = {}
        if seed is not None or not manifest.parameters:
            self._file = None
        elif PARAMETERS not in manifest.files and (folder / PARAMETERS).exists():
            raise BundleError(
                f"The manifest does not list {folder / PARAMETERS}. Build a bundle from that file."
            )
        else:
            self._file = read_index(folder / PARAMETERS, self._parameters, self.guards if in_place else None)
            self._known = dict(self._file.buffers)

    def of(self, names: Collection[str]) -> dict[str, Any]:
        """Seeded ones are drawn now, and kept."""
        if missing := {name: self._parameters[name] for name in names if name not in self._known}:
            self._known |= seeded_weights(missing, self._seed or 0)
        return {name: self._known[name] for name in names}

    def index(self, read: Collection[str]) -> Index:
        """An index of all parameters. Seeded ones that are not `read` are memory that is never touched."""
        if self._file is not None:
            return self._file
        unread = {name: aligned(each.nbytes) for name, each in self._parameters.items() if name not in read}
        return index_of(unread | self.of(read))

    def pieces(self, offsets: Mapping[str, int], start: int = 0) -> Iterator[Piece]:
        """Seeded ones are drawn as they are copied, so they need not all fit into the host's memory."""
        for name, at in offsets.items():
            if name in self._known:
                yield from _chunks(start + at, self._known[name])
            else:
                yield start + at, seeded_chunks(self._seed or 0, name, self._parameters[name])


def _chunks(at: int, data: Any) -> Iterator[Piece]:
    view = memoryview(data).cast("B")
    for first in range(0, len(view), CHUNK_BYTES):
        yield at + first, [view[first : first + CHUNK_BYTES]]


def compiled_of(folder: Path, manifest: Manifest) -> Compiled:
    if manifest.compiled is None:
        raise BundleError(f"{folder} is not compiled yet. Run `tank compile {folder}`.")
    return manifest.compiled


def load_program(
    folder: Path,
    manifest: Manifest,
    threads: int | None = None,
    seed: int | None = None,
    driver: Driver | None = None,
) -> Program:
    """Loads all of a model onto one device: `driver`, or else the default one of the bundle's target."""
    compiled = compiled_of(folder, manifest)
    driver, vmfb = driver or compiled.runs_on, folder / compiled.file(VMFB)
    check_hardware(compiled, folder, driver=driver)
    # A CPU maps the file, but weights that do not stay in memory would be read again for every token.
    advice = "Use a larger device, or build with --quant fp8 or int4."
    sizing.require_memory(f"The model in {folder}", manifest.weight_bytes, driver.free_bytes(), advice)
    weights = Weights(folder, manifest, seed, in_place=not driver.is_gpu)
    copies = seed is not None and read_reflection(vmfb, "tank.parameters")
    index = index_of({}) if copies else weights.index(manifest.parameters)
    program = Program(vmfb, compiled, index, Device(driver, threads, scheduled=manifest.module is not None))
    program.device.guards += weights.guards
    program.weights = weights
    if offsets := _offsets(program):
        _fill(program, list(weights.pieces(offsets)))
    return program


def load_draft_head(folder: Path, manifest: Manifest, target: Program, seed: int | None = None) -> Program:
    """Loads a draft head onto the device of `target`, whose parameters it may borrow."""
    head, device = manifest.head, target.device
    compiled = manifest.on(device.driver).compiled
    assert head and compiled
    check_hardware(compiled, folder, driver=device.driver)
    own = {name: parameter for name, parameter in head.parameters.items() if name not in head.borrowed}
    need = sum(parameter.nbytes for parameter in head.parameters.values())
    sizing.require_memory(f"The head in {folder}", need, device.driver.free_bytes(), "Use a larger device.")
    guards = None if device.driver.is_gpu else device.guards
    stored = (
        read_index(folder / HEAD_PARAMETERS, own, guards).buffers
        if seed is None
        else seeded_weights(own, seed)
    )
    index = index_of({**stored, **target.weights.of(head.borrowed)})
    program = Program(folder / compiled.file(HEAD_VMFB), compiled, index, device)
    fill_parameters(program, index)
    return program


def fill_parameters(program: Program, index: Index) -> None:
    """Copies the parameters of an index to the device now, if the program has an allocation for them."""
    if offsets := _offsets(program):
        _fill(program, [piece for name, at in offsets.items() for piece in _chunks(at, index.buffers[name])])


def _offsets(program: Program) -> dict[str, int]:
    """Where each parameter goes, if the program has them copied into an allocation."""
    reflection = program.reflection("tank.parameters")
    return dict(json.loads(reflection["offsets"])) if reflection else {}


def _fill(program: Program, pieces: list[Piece]) -> None:
    """An entry point would do this on its first call, more slowly. Recorded steps would not."""
    program.device.fill(program.call("tank.parameters").get_as_object(0, rt.HalBuffer), pieces)
