"""The contract between the plans, which launch kernels for an op, and whatever records those launches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sharktank_like.ops import MOST_MATRICES, Op
from tank_runtime.errors import CompileError

from .index import Size, larger, smaller

MOST_WORKERS = 64


@dataclass(frozen=True)
class Buffer:
    """A tensor on the device. `handle` means something to the recorder alone."""

    handle: Any
    dtype: str
    shape: tuple[Size, ...]


class Operands(SimpleNamespace):
    """An op's buffers and scalars by name. Its `optional` ones are None where it lacks them."""

    def __init__(self, op: Op, given: Mapping[str, Any]) -> None:
        super().__init__(**dict.fromkeys(op.optional) | dict(given))


def padded_matrices(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The outputs of an op's matrices, and a 0 for each that the kernels have room for beyond them."""
    if len(sizes) > MOST_MATRICES:
        raise CompileError(f"The kernels take {MOST_MATRICES} matrices in one op, not {len(sizes)}.")
    return sizes + (0,) * (MOST_MATRICES - len(sizes))


def single_rows_of(rows: Size, decode_rows: Size) -> tuple[Size, Size]:
    """Returns how many rows attention takes one at a time, and a positive number if it must first store all.

    A row stores its own key only if every row is alone in its sequence, which entry points signal by a count
    equal to `rows`. To take all rows one at a time without that promise, they pass a larger count: by two
    if most rows are in short runs, so that it pays to take neighbours together.
    """
    return smaller(rows, decode_rows), larger(rows - decode_rows, decode_rows - rows)


class Function(str):
    """A constant that names another function of the backend, as a kernel's `source` does."""


@dataclass(frozen=True)
class Kernel:
    """One specialization of a kernel. Its arguments are its buffers, then its scalars as i32."""

    #: This is "file.function" within the backend's folder.
    source: str
    #: Names and dtypes, in the order of the bindings.
    buffers: tuple[tuple[str, str], ...]
    writes: tuple[str, ...]
    scalars: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Executable:
    """A built kernel: where it is in the MLIR, and how many i32 constants it takes."""

    #: It has the form `@executable::@variant::@export`.
    symbol: str
    constant_count: int

    def constants(self, scalars: Sequence[Size]) -> list[Size]:
        """The kernel never reads those beyond its scalars."""
        return [*scalars, *[0] * (self.constant_count - len(scalars))]


class Recorder(ABC):
    """Takes a plan's launches, in order. Each launch sees the results of all before it."""

    #: Whether a launch may bind a buffer twice. IREE's scheduler would copy it.
    allows_aliases = True

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def workers(self) -> Size:
        """How many threads a CPU runs workgroups on. Where that is not known, it is taken to be the most."""
        return MOST_WORKERS

    def unread(self, stand_in: Buffer, dtype: str) -> Buffer | None:
        """Fills an argument that this launch does not read, so it can share a kernel with those that do."""
        return Buffer(stand_in.handle, dtype, (1,)) if self.allows_aliases else None

    def launch(
        self, source: str, grid: Sequence[Size], writes: Sequence[str] = ("out",), /, **args: Any
    ) -> None:
        """UPPER_CASE arguments are compile-time constants. The others are buffers, None or integers."""
        constants = {name: value for name, value in args.items() if name.isupper()}
        args = {name: args[name] for name in self.backend.argument_order(source, args)}
        buffers = {name: value for name, value in args.items() if isinstance(value, Buffer)}
        scalars = {n: v for n, v in args.items() if v is not None and n not in constants and n not in buffers}
        kernel = Kernel(
            source,
            tuple((name, buffer.dtype) for name, buffer in buffers.items()),
            tuple(name for name in writes if name in buffers),
            tuple(scalars),
            tuple(constants.items()),
        )
        self.dispatch(kernel, (*grid, 1, 1)[:3], list(buffers.values()), list(scalars.values()))

    @abstractmethod
    def dispatch(
        self, kernel: Kernel, grid: Sequence[Size], buffers: Sequence[Buffer], scalars: Sequence[Size]
    ) -> None: ...

    def copy(self, source: Buffer, target: Buffer) -> None:
        """Only the plans that IREE generates copy and fill."""
        raise NotImplementedError

    def fill(self, target: Buffer, pattern: Size, bits: int) -> None:
        raise NotImplementedError

    @abstractmethod
    def scratch(self, dtype: str, *shape: Size) -> Buffer:
        """Uninitialized memory that lasts until the plan, or the branch of it, ends."""

    @abstractmethod
    def when(self, positive: Size, body: Callable[[], None]) -> None:
        """Runs `body` if `positive > 0`."""


class Backend(ABC):
    """One family of kernels, for one target."""

    #: The `#hal.executable.target` attribute.
    hal_target: str
    #: Whether parameters are copied into one allocation, rather than mapped where they are.
    copies_parameters: bool
    #: The phase that `iree-compile` starts after.
    compile_from: str

    @abstractmethod
    def has_kernels(self, op: Op) -> bool:
        """Returns whether `plan` takes the op. IREE compiles the portable body of any other."""

    @abstractmethod
    def plan(self, op: Op, recorder: Recorder, operands: Mapping[str, Any]) -> None:
        """Launches the kernels of `op`. `operands` has its inputs, outputs and scalars by name."""

    def argument_order(self, source: str, names: Iterable[str]) -> list[str]:
        """`names` in the order in which the kernel takes them."""
        return list(names)

    def adjacent(self, op: Op) -> list[list[str]]:
        """Groups of parameters that the plan reads through the first, and that must follow it in memory."""
        return []

    @abstractmethod
    def build(self, kernels: Sequence[Kernel], folder: Path) -> tuple[str, dict[Kernel, Executable]]:
        """Compiles into `folder`. Returns the `hal.executable` ops as MLIR, and where each kernel is."""
