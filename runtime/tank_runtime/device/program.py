"""A VMFB loaded on its device: calls into it, and memory on the device and beside it."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
from iree.runtime import _binding  # noqa: TID251
from numpy.typing import NDArray

from ..bundle.manifest import ITEM_BYTES, Compiled
from ..errors import BundleError, DeviceError, OptionError
from ..machine import hardware, hip
from ..versions import IREE_RUNTIME, tool_versions

_ELEMENT_TYPES = {
    "f32": rt.HalElementType.FLOAT_32,
    "bf16": rt.HalElementType.BFLOAT_16,
    "f16": rt.HalElementType.FLOAT_16,
    "fp8_fn": rt.HalElementType.FLOAT_8_E4M3_FN,
    "fp8_fnuz": rt.HalElementType.FLOAT_8_E4M3_FNUZ,
    "u8": rt.HalElementType.UINT_8,
    "i8": rt.HalElementType.INT_8,
    "i16": rt.HalElementType.INT_16,
    "i32": rt.HalElementType.INT_32,
    "i64": rt.HalElementType.INT_64,
}
_ITEM_BYTES = ITEM_BYTES | {"i8": 1, "i16": 2}
_CHUNK_BYTES = 16 << 20
#: How long an idle CPU worker waits for the next step before it sleeps.
_SPIN_MICROSECONDS = 50

# IREE registers its types once for a process, and reads its flags when a driver is made.
_INSTANCE = rt.VmInstance()
_FLAGS_LOCK = threading.Lock()


def check_hardware(compiled: Compiled, bundle: Path | str, advice: str | None = None) -> None:
    """Refuses a VMFB that this machine cannot run, before any of its code is loaded."""
    again = advice or f"Recompile it here with `tank compile {bundle} --target auto`."
    if compiled.driver == "local-task":
        missing = sorted(set(compiled.cpu_features) - hardware.cpu_features())
        if compiled.cpu_architecture != hardware.cpu_architecture():
            raise DeviceError(f"{bundle} is compiled for {compiled.cpu_architecture} CPUs. {again}")
        if missing:
            raise DeviceError(
                f"{bundle} is compiled for a CPU with {', '.join(missing)}, which this one lacks. {again}"
            )
        return
    maker, present = (
        ("an NVIDIA", hardware.cuda_gpu()) if compiled.driver == "cuda" else ("an AMD", hardware.hip_gpu())
    )
    if present is None:
        raise DeviceError(
            f"{bundle} is compiled for {compiled.target}, and needs {maker} GPU and its driver. {again}"
        )
    portable = compiled.driver == "cuda" and compiled.target not in hardware.MACHINE_CODE_TARGETS
    if present != compiled.target and not (portable and int(present[3:]) >= int(compiled.target[3:])):
        raise DeviceError(f"{bundle} is compiled for {compiled.target}, and this GPU is {present}. {again}")
    if compiled.driver == "cuda" and compiled.tuned:
        # The first release wrote PTX 8.7.
        needed, found = compiled.cuda_version or ((12, 8) if portable else (12, 0)), hardware.cuda_version()
        if found < needed:
            other = "" if compiled.cuda_version else f", or recompile with `tank compile {bundle}`"
            raise DeviceError(
                f"{bundle} needs an NVIDIA driver for CUDA {needed[0]}.{needed[1]} or later, and this one is "
                f"for CUDA {found[0]}.{found[1]}. Update the driver{other}."
            )


@functools.cache
def open_device(driver: str, threads: int | None, scheduled: bool) -> Any:
    """A device is shared and never closed: freeing a buffer or a command buffer after its device crashes."""
    if threads is not None and not 1 <= threads <= 64:
        raise OptionError(f"--threads must be from 1 to 64, not {threads}.")
    # With streams off, a reusable command buffer is a CUDA graph.
    flags = {
        "cuda": ["--cuda_async_allocations=false" if scheduled else "--cuda_use_streams=false"],
        "local-task": [
            f"--task_topology_group_count={threads or 0}",
            f"--task_worker_spin_us={_SPIN_MICROSECONDS}",
        ],
    }.get(driver, [])
    if driver == "hip" and (gpu := hip.gpu()):
        flags = [f"--hip_default_index={gpu.index}"]
    with _FLAGS_LOCK:
        try:
            _binding.parse_flags(*flags)
            allocators = ["caching"] if scheduled and driver != "local-task" else None
            device = _binding.create_hal_driver(driver).create_default_device(allocators)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))  # Not even when Python exits.
            _binding.disable_leak_checker()
            return device
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"IREE could not open the {driver} device: {_summary(error)}") from None
        finally:
            _binding.parse_flags("--cuda_async_allocations=true", "--hip_default_index=0")
            _binding.parse_flags(
                "--cuda_use_streams=true", "--task_topology_group_count=0", "--task_worker_spin_us=0"
            )


def _summary(error: Exception) -> str:
    return str(error).strip().splitlines()[0][-300:]


class Program:
    """One context on one device. It is not safe to use from two threads at once."""

    def __init__(
        self,
        vmfb: Path,
        compiled: Compiled,
        parameters: Any,
        threads: int | None = None,
        scheduled: bool = False,
    ) -> None:
        """`parameters` is an `iree.runtime.ParameterIndex`.

        A program that IREE `scheduled` allocates on every call, so it gets streams and a caching allocator.
        """
        if not vmfb.is_file():
            raise BundleError(f"{vmfb} is missing. Run `tank compile {vmfb.parent}`.")
        self.driver, self.threads = compiled.driver, threads
        #: These own the memory that the program reads.
        self.parameters, self.lenders = parameters, tuple[Any, ...]()
        self._enter = hardware.enter_cuda if self.driver == "cuda" else lambda: None
        self._enter()
        self.device = open_device(compiled.driver, threads, scheduled)
        self._timeline, self._now = self.device.create_semaphore(0), 0
        self._functions: dict[str, Any] = {}
        try:
            self._module = rt.VmModule.copy_buffer(_INSTANCE, vmfb.read_bytes())
            provider = rt.create_io_parameters_module(_INSTANCE, parameters.create_provider(scope="model"))
            modules = [provider, rt.create_hal_module(_INSTANCE, self.device), self._module]
            self._context = rt.VmContext(_INSTANCE, modules)
        except (RuntimeError, ValueError, IndexError) as error:
            if "OUT_OF_MEMORY" in str(error) or "RESOURCE_EXHAUSTED" in str(error):
                raise DeviceError(f"The device ran out of memory while loading {vmfb.parent}.") from None
            raise BundleError(
                f"The installed IREE ({''.join(tool_versions([IREE_RUNTIME]).values())}) cannot load {vmfb}: "
                f"{_summary(error)}\nRecompile it with `tank compile {vmfb.parent}`, in the full install."
            ) from None

    def call(self, name: str, *args: Any) -> Any:
        """Calls with integers and IREE objects. Returns the `VmVariantList` of results."""
        self._enter()
        if name not in self._functions:
            self._functions[name] = self._module.lookup_function(name)
        inputs, results = rt.VmVariantList(len(args)), rt.VmVariantList(2)
        for arg in args:
            (inputs.push_int if isinstance(arg, int) else inputs.push_ref)(arg)
        self._context.invoke(self._functions[name], inputs, results)
        return results

    def reflection(self, name: str) -> dict[str, str] | None:
        """A function's attributes, or None if the VMFB has no such function."""
        if name not in self._module.function_names:
            return None
        return dict(self._module.lookup_function(name).reflection)

    def run(self, name: str, *args: Any) -> list[Any]:
        """Calls a function that returns tensors, and gives their buffer views."""
        results = self.call(name, *args)
        return [results.get_as_object(i, rt.HalBufferView) for i in range(len(results))]

    def submit(self, commands: Any) -> int:
        """Queues a command buffer behind the others. Keep it until it has run. Returns its number."""
        self._enter()
        # CUDA's one stream keeps the order. A wait would hold the commands back on the host.
        ordered = self.driver == "cuda" or self._timeline.query() >= self._now
        after = [] if ordered else [(self._timeline, self._now)]
        self.device.queue_execute(commands, after, [(self._timeline, self._now + 1)])
        self._now += 1
        return self._now

    def wait(self, number: int = 0, arrived: Callable[[], bool] | None = None, nap: float = 0.0) -> None:
        """Waits for that command buffer, or for all. Any thread may.

        IREE reports the end through two sleeping threads. A caller that can see its results arrive in
        staging memory passes `arrived`, and this polls that instead, every `nap` seconds.
        """
        self._enter()
        number = number or self._now
        while arrived and self._timeline.query() < number:
            if arrived():
                return
            time.sleep(nap) if nap else os.sched_yield()  # Lets other Python threads run.
        self._timeline.wait(number)

    def allocate(self, size: int) -> Any:
        """Uninitialized device memory. It is never host-visible, which on CUDA would be managed memory."""
        return self._allocate(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, size)

    def allocate_staging(self, size: int) -> tuple[Any, NDArray[np.uint8]]:
        """Host memory that the device can copy to and from, and its bytes."""
        memory = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE | rt.MemoryType.HOST_CACHED
        buffer = self._allocate(memory, rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING, size)
        return buffer, buffer.map().asarray([size], np.dtype(np.uint8))

    def _allocate(self, memory: int, usage: int, size: int) -> Any:
        self._enter()
        try:
            return self.device.allocator.allocate_buffer(memory, usage, max(size, 4))
        except (RuntimeError, ValueError, MemoryError):
            raise DeviceError(
                f"Could not allocate {size / 1e9:.2f} GB for the device. Use fewer --kv-pages."
            ) from None

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        buffer = self.allocate(math.prod(shape) * _ITEM_BYTES[dtype])
        return rt.HalBufferView(buffer, list(shape), _ELEMENT_TYPES[dtype])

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
            (staging, raw), done = self.allocate_staging(_CHUNK_BYTES), self.device.create_semaphore(0)
            for count, (offset, chunk) in enumerate(chunks[worker::workers], 1):
                raw[: len(chunk)] = chunk
                commands = rt.HalCommandBuffer(self.device)
                commands.copy(staging, target, 0, offset, len(chunk), end=True)
                self.device.queue_execute(commands, [], [(done, count)])
                done.wait(count)

        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(copy, range(workers)))

    def download(self, view: Any, dtype: Any) -> NDArray[Any]:
        staging, raw = self.allocate_staging(view.byte_length)
        self._copy(view.get_buffer(), staging, view.byte_length)
        return raw.view(dtype).reshape(view.shape).copy()

    def _copy(self, source: Any, target: Any, size: int) -> None:
        if size:
            commands = rt.HalCommandBuffer(self.device)
            commands.copy(source, target, length=size, end=True)
            self.submit(commands)
            self.wait()

    def free_bytes(self) -> int | None:
        return hardware.free_bytes(self.driver)
