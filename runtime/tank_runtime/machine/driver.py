"""What tank has to know about an IREE driver, both to compile for it and to run on it."""

from __future__ import annotations

from collections.abc import Iterator


class Driver:
    """The defaults are those of a GPU."""

    #: IREE's name for it, which manifests hold.
    name: str
    is_gpu = True
    #: What has to be installed for the driver to open.
    library: str
    #: A file that exists if the hardware does.
    device_file: str | None = None

    #: For `iree-compile`. "{target}" stands for the target's name, and for a CPU that is LLVM's.
    compiler_flags: tuple[str, ...]
    #: The backend and the format by which IREE's HAL knows an executable of Triton's kernels.
    executable_target: tuple[str, str]
    #: What Triton compiles to, unless the target gets machine code.
    object_kind: str

    #: Whether command buffers run in the order of their submission, with no semaphore between them.
    #: Then the host can queue a step ahead, and can poll staging memory for its end.
    runs_in_order = False

    def present_target(self) -> str | None:
        """The device that a bundle would run on, as a target's name, or None if there is none."""
        raise NotImplementedError

    def auto_target(self) -> str | None:
        """The same, if `--target auto` may choose it."""
        return self.present_target()

    def can_run(self, target: str, present: str) -> bool:
        return target == present

    def description(self) -> str:
        """The present device, in words."""
        raise NotImplementedError

    def free_bytes(self) -> int | None:
        """The memory that the device can still give, if the system says."""
        raise NotImplementedError

    def iree_flags(self, threads: int | None, scheduled: bool) -> dict[str, tuple[object, object]]:
        """For each flag of IREE's runtime, the value to open the device with and the one to restore."""
        return {}

    def enter(self) -> None:
        """Makes the device usable from the calling thread."""

    def notes(self) -> Iterator[str]:
        """What `tank doctor` points out about the present device."""
        yield from ()
