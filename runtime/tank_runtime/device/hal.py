"""A device as IREE's HAL opens it: a queue of commands, its memory, and copies to and from that."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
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
_CHUNK_BYTES = 16 << 20
#: A device calls each of its guards after every wait. One raises if the results cannot be trusted.
Guard = Callable[[], None]

# IREE registers its types once for a process, and reads its flags when a driver is made.
INSTANCE = rt.VmInstance()
_FLAGS_LOCK = threading.Lock()
# The instance and the devices are never freed, which the binding would report at exit.
_binding.disable_leak_checker()


@functools.cache
def open_device(driver: Driver, threads: int | None, scheduled: bool) -> Any:
    """A device is shared and never closed: freeing a buffer or a command buffer after its device crashes.

    A program that IREE `scheduled` allocates on every call, so on a GPU it gets a caching allocator.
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

    def __init__(self, driver: Driver, threads: int | None, scheduled: bool) -> None:
        driver.enter()
        self.driver, self.threads, self.hal = driver, threads, open_device(driver, threads, scheduled)
        self.guards: list[Guard] = []
        self._timeline, self._submitted = self.hal.create_semaphore(0), 0

    def submit(self, commands: Any) -> int:
        """Queues a command buffer behind the others, and returns its number. Keep it until it has run."""
        self.driver.enter()
        # A wait that is not needed would hold the commands back on the host.
        ordered = self.driver.runs_in_order or self._timeline.query() >= self._submitted
        after = [] if ordered else [(self._timeline, self._submitted)]
        self.hal.queue_execute(commands, after, [(self._timeline, self._submitted + 1)])
        self._submitted += 1
        return self._submitted

    def wait(
        self, number: int = 0, arrived: Callable[[], bool] | None = None, poll_seconds: float = 0
    ) -> None:
        """Waits for that command buffer, or for all.

        IREE reports the end through two sleeping threads. A caller that can see its results arrive in
        staging memory passes `arrived`, and this polls that instead.
        """
        self.driver.enter()
        number = number or self._submitted
        while arrived and self._timeline.query() < number:
            if arrived():
                break
            # Either call lets other Python threads run.
            time.sleep(poll_seconds) if poll_seconds else os.sched_yield()
        else:
            self._timeline.wait(number)
        for guard in self.guards:
            guard()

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

    def fill(self, target: Any, pieces: Sequence[tuple[int, Any]]) -> None:
        """Copies each piece, a buffer of bytes, to its offset in `target`, on several threads.

        IREE's own loader uses one thread and pins new memory for each tensor, at about 1 GB/s.
        """
        arrays = [(offset, np.frombuffer(piece, np.uint8)) for offset, piece in pieces]
        chunks = [
            (offset + start, array[start : start + _CHUNK_BYTES])
            for offset, array in arrays
            for start in range(0, len(array), _CHUNK_BYTES)
        ]
        workers = min(8, hardware.cpu_count())

        def copy(worker: int) -> None:
            (staging, raw), done = self.allocate_staging(_CHUNK_BYTES), self.hal.create_semaphore(0)
            for count, (offset, chunk) in enumerate(chunks[worker::workers], 1):
                raw[: len(chunk)] = chunk
                commands = rt.HalCommandBuffer(self.hal)
                commands.copy(staging, target, 0, offset, len(chunk), end=True)
                self.hal.queue_execute(commands, [], [(done, count)])
                done.wait(count)

        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(copy, range(workers)))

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
