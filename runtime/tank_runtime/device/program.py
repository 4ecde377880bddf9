"""A VMFB that is loaded on its device, and calls into it."""

from __future__ import annotations

import contextlib
import weakref
from pathlib import Path
from typing import Any

import iree.runtime as rt
import msgspec

from ..bundle.manifest import Compiled
from ..bundle.sections import Sections
from ..errors import BundleError, DeviceError
from ..machine import cuda, hardware
from ..machine.driver import Driver
from ..versions import IREE_RUNTIME, tool_versions
from .hal import INSTANCE, Device, summary
from .parameter_index import Index


def check_hardware(
    compiled: Compiled, bundle: Path | str, advice: str | None = None, driver: Driver | None = None
) -> None:
    """Refuses a VMFB that this machine, or that device of it, cannot run, before its code is loaded."""
    driver, target, built = driver or compiled.runs_on, compiled.target, f"{bundle} is compiled for"
    if driver.name != compiled.driver:
        raise DeviceError(
            f"{built} {target}, so it cannot run on {driver.label}. "
            f"Add that with `tank compile {bundle} --target {target},{driver.present_target()}`."
        )
    again = advice or f"Recompile it here with `tank compile {bundle} --target auto`."
    if (present := driver.present_target()) is None:
        raise DeviceError(f"{built} {target}, and needs such a GPU and {driver.library}. {again}")
    if not driver.can_run(target, present):
        raise DeviceError(f"{built} {target}, and this GPU is {present}. {again}")
    if other := hardware.cpu_lacks(compiled.cpu_architecture, compiled.cpu_features):
        raise DeviceError(f"{built} {other}. {again}")
    if (needed := compiled.cuda_version) and (found := cuda.version()) < needed:
        raise DeviceError(
            f"{bundle} needs an NVIDIA driver for CUDA {needed[0]}.{needed[1]} or later, and this one is for "
            f"CUDA {found[0]}.{found[1]}. Update the driver. A bundle from an earlier release may also run "
            "after `tank compile`."
        )


def read_reflection(vmfb: Path, function: str) -> dict[str, str] | None:
    """As `Program.reflection`, with no device. A VMFB that does not load has none: `Program` says why."""
    try:
        module = rt.VmModule.copy_buffer(INSTANCE, vmfb.read_bytes())
        return (
            dict(module.lookup_function(function).reflection) if function in module.function_names else None
        )
    except (OSError, RuntimeError, ValueError, IndexError):
        return None


def forward_entry(streams: bool, pictures: bool, adapted: bool) -> str:
    """Names the entry point of a step. One with `pictures` always gives the `streams`."""
    return ("streams" if streams else "step") + "_pictures" * pictures + "_lora" * adapted


def read_sections(vmfb: Path, pictures: bool = False, adapted: bool = False) -> Sections | None:
    """Returns None if the VMFB cannot run a range of layers."""
    reflection = read_reflection(vmfb, f"{forward_entry(True, pictures, adapted)}.record_layers")
    return msgspec.json.decode(reflection["sections"], type=Sections) if reflection else None


def _release(parameters: Index, device: Device) -> None:
    """A CPU reads the parameters where they are, and may still be at a step whose caller was interrupted."""
    if not device.driver.is_gpu:
        with contextlib.suppress(RuntimeError, BundleError):
            device.wait()


class Program:
    """One context on one device. It is not safe to use from two threads at once."""

    def __init__(
        self, vmfb: Path, compiled: Compiled, parameters: Index, device: Device | None = None
    ) -> None:
        """The default device is that of its driver."""
        if not vmfb.is_file():
            raise BundleError(f"{vmfb} is missing. Run `tank compile {vmfb.parent}`.")
        #: The bundle's `Weights`, from which a tower and a draft head take theirs.
        self.weights: Any = None
        self.device = device or Device(compiled.runs_on, None, False)
        weakref.finalize(self, _release, parameters, self.device).atexit = False
        self._functions: dict[str, Any] = {}
        try:
            self._module = rt.VmModule.copy_buffer(INSTANCE, vmfb.read_bytes())
            provider = rt.create_io_parameters_module(INSTANCE, parameters.create_provider(scope="model"))
            modules = [provider, rt.create_hal_module(INSTANCE, self.device.hal), self._module]
            self._context = rt.VmContext(INSTANCE, modules)
        except (RuntimeError, ValueError, IndexError) as error:
            if "OUT_OF_MEMORY" in str(error) or "RESOURCE_EXHAUSTED" in str(error):
                raise DeviceError(f"The device ran out of memory while loading {vmfb.parent}.") from None
            raise BundleError(
                f"The installed IREE ({''.join(tool_versions([IREE_RUNTIME]).values())}) cannot load {vmfb}: "
                f"{summary(error)}\nRecompile it with `tank compile {vmfb.parent}`, in the full install."
            ) from None

    def call(self, name: str, *args: Any) -> Any:
        """Calls with integers and IREE objects. Returns the `VmVariantList` of results."""
        self.device.driver.enter()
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
