"""A device as IREE's HAL opens it: a queue of commands, its memory, and copies to and from that."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import iree.runtime as rt
import ml_dtypes
import numpy as np
from iree.runtime import _binding  # noqa: TID251
from numpy.typing import NDArray

from ..errors import DeviceError, OptionError
from ..machine import hardware
from ..machine.driver import Driver

_HAL = rt.HalElementType
#: For each dtype, IREE's type and NumPy's.
_TYPES: dict[str, tuple[Any, Any]] = {
    "f32": (_HAL.FLOAT_32, np.float32),
    "bf16": (_HAL.BFLOAT_16, ml_dtypes.bfloat16),
    "f16": (_HAL.FLOAT_16, np.float16),
    "fp8_fn": (_HAL.FLOAT_8_E4M3_FN, ml_dtypes.float8_e4m3fn),
    "fp8_fnuz": (_HAL.FLOAT_8_E4M3_FNUZ, ml_dtypes.float8_e4m3fnuz),
    "u8": (_HAL.UINT_8, np.uint8),
    "i8": (_HAL.INT_8, np.int8),
    "i16": (_HAL.INT_16, np.int16),
    "i32": (_HAL.INT_32, np.int32),
    "i64": (_HAL.INT_64, np.int64),
}
NUMPY_TYPES = {name: np.dtype(numpy) for name, (_, numpy) in _TYPES.items()}
CHUNK_BYTES = 16 << 20
#: A device calls each of its guards after every wait. One raises if the results cannot be trusted.
Guard = Callable[[], None]
#: An offset, and the buffers of bytes that follow each other from there. They may be made as they are read.
Piece = tuple[int, Iterable[Any]]
_COPYING_THREADS = 16

# IREE registers its types once for a process, and reads its flags when a driver is made.
INSTANCE = rt.VmInstance()
_FLAGS_LOCK = threading.Lock()
# The instance and the devices are never freed, which the binding would report at exit.
_binding.disable_leak_checker()


@functools.cache
def open_device(driver: Driver, threads: int | None, scheduled: bool, lane: Hashable = 0) -> Any:
    """A device is shared and never closed: freeing a buffer or a command buffer after its device crashes.

    A program that IREE `scheduled` allocates on every call, so on a GPU it gets a caching allocator.
    Each `lane` has a stream of its own on a GPU, and threads of its own on a CPU.
    """
    if threads is not None and not 1 <= threads <= 64:
        raise OptionError(f"--threads must be from 1 to 64, not {threads}.")
    flags = driver.iree_flags(threads, scheduled)
    with _FLAGS_LOCK:
        try:
            _binding.parse_flags(*(f"--{name}={value}" for name, (value, _) in flags.items()))
            allocators = ["caching"] if scheduled and driver.is_gpu else None
            device = _binding.create_hal_driver(driver.name).create_default_device(allocators)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))  # This keeps it even when Python exits.
            return device
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"IREE could not open the {driver.name} device: {summary(error)}") from None
        finally:
            _binding.parse_flags(*(f"--{name}={default}" for name, (_, default) in flags.items()))


def summary(error: Exception) -> str:
    """The end of the first line of one of IREE's long messages."""
    return str(error).strip().splitlines()[0][-300:]


class Device:
    """One ordered queue on a device. Only `wait` may be called from several threads at once."""

    def __init__(self, driver: Driver, threads: int | None, scheduled: bool, lane: Hashable = 0) -> None:
        driver.enter()
        self.driver, self.threads, self.lane = driver, threads, lane
        self.hal = open_device(driver, threads, scheduled, lane)
        self.guards: list[Guard] = []
        self._timeline, self.submitted = self.hal.create_semaphore(0), 0

    def submit(self, commands: Any) -> int:
        """Queues a command buffer behind the others, and returns its number. Keep it until it has run."""
        self.driver.enter()
        # A wait that is not needed would hold the commands back on the host.
        ordered = self.driver.runs_in_order or self._timeline.query() >= self.submitted
        after = [] if ordered else [(self._timeline, self.submitted)]
        self.hal.queue_execute(commands, after, [(self._timeline, self.submitted + 1)])
        self.submitted += 1
        return self.submitted

    def wait(
        self, number: int = 0, arrived: Callable[[], bool] | None = None, poll_seconds: float = 0
    ) -> None:
        """Waits for that command buffer, or for all.

        IREE reports the end through two sleeping threads. A caller that can see its results arrive in
        staging memory passes `arrived`, and this polls that instead.
        """
        self.driver.enter()
        number = number or self.submitted
        while arrived and self._timeline.query() < number:
            if arrived():
                break
            hardware.pause(poll_seconds)
        else:
            with self.driver.waiting():
                self._timeline.wait(number)
        for guard in self.guards:
            guard()

    def has_run(self, number: int) -> bool:
        return bool(self._timeline.query() >= number)

    def allocate(self, size: int) -> Any:
        """Returns uninitialized device memory. It is not host-visible, which on CUDA would be managed."""
        return self._allocate(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, size)

    def allocate_staging(self, size: int) -> tuple[Any, NDArray[np.uint8]]:
        """Returns host memory that the device can copy to and from, and its bytes."""
        memory = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE | rt.MemoryType.HOST_CACHED
        buffer = self._allocate(memory, rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING, size)
        return buffer, buffer.map().asarray([size], np.dtype(np.uint8))

    def _allocate(self, memory: int, usage: int, size: int) -> Any:
        self.driver.enter()
        try:
            return self.hal.allocator.allocate_buffer(memory, usage, max(size, 4))
        except (RuntimeError, ValueError, MemoryError):
            raise DeviceError(
                f"Could not allocate {size / 1e9:.2f} GB for the device. Use fewer --kv-pages."
            ) from None

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        buffer = self.allocate(math.prod(shape) * NUMPY_TYPES[dtype].itemsize)
        return rt.HalBufferView(buffer, list(shape), _TYPES[dtype][0])

    def upload(self, array: NDArray[Any], dtype: str) -> Any:
        view = self.empty(array.shape, dtype)
        staging, raw = self.allocate_staging(array.nbytes)
        raw[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self._copy(staging, view.get_buffer(), array.nbytes)
        return view

    def fill(self, target: Any, pieces: Sequence[Piece]) -> None:
        """Copies each piece to its offset in `target`, on several threads.

        IREE's own loader uses one thread and pins new memory for each tensor, at about 1 GB/s.
        """
        own = threading.local()

        def flush(at: int, size: int) -> None:
            commands, own.count = rt.HalCommandBuffer(self.hal), own.count + 1
            commands.copy(own.staging, target, 0, at, size, end=True)
            self.hal.queue_execute(commands, [], [(own.done, own.count)])
            own.done.wait(own.count)

        def copy(piece: Piece) -> None:
            if not hasattr(own, "done"):
                own.staging, own.raw = self.allocate_staging(CHUNK_BYTES)
                own.done, own.count = self.hal.create_semaphore(0), 0
            (at, chunks), held = piece, 0
            for chunk in chunks:
                rest = np.frombuffer(chunk, np.uint8)
                while size := min(len(rest), CHUNK_BYTES - held):
                    own.raw[held : held + size], rest, held = rest[:size], rest[size:], held + size
                    if held == CHUNK_BYTES:
                        flush(at, held)
                        at, held = at + held, 0
            if held:
                flush(at, held)

        with ThreadPoolExecutor(min(_COPYING_THREADS, hardware.cpu_count())) as pool:
            list(pool.map(copy, pieces))

    def pin(self, contents: Sequence[tuple[int, Sequence[Piece]]]) -> list[Any]:
        """Returns host memory that kernels can read, for each size with its pieces."""

        def copy(raw: NDArray[np.uint8], piece: Piece) -> None:
            end, chunks = piece
            for chunk in chunks:
                raw[end : (end := end + len(chunk))] = np.frombuffer(chunk, np.uint8)

        buffers, copies = [], []
        with ThreadPoolExecutor(min(_COPYING_THREADS, hardware.cpu_count())) as pool:
            for size, pieces in contents:
                buffer, raw = self.allocate_staging(size)
                buffers.append(buffer)
                copies += [pool.submit(copy, raw, piece) for piece in pieces]
        for each in copies:
            each.result()
        return buffers

    def download(self, view: Any, dtype: Any) -> NDArray[Any]:
        staging, raw = self.allocate_staging(view.byte_length)
        self._copy(view.get_buffer(), staging, view.byte_length)
        return raw.view(dtype).reshape(view.shape).copy()

    def _copy(self, source: Any, target: Any, size: int) -> None:
        if size:
            commands = rt.HalCommandBuffer(self.hal)
            commands.copy(source, target, length=size, end=True)
            self.submit(commands)
            self.wait()
