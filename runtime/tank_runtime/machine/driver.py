"""What tank has to know about an IREE driver, both to compile for it and to run on it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence


class Driver:
    """A driver, and one of its devices. The defaults are those of a GPU."""

    #: IREE's name for it, which manifests hold.
    name: str
    is_gpu = True
    #: The names of its targets start so. A plan for an absent device assumes the typical one.
    target_prefix: str | tuple[str, ...]
    typical_target: str
    #: What has to be installed for the driver to open.
    library: str
    #: A file that exists if the hardware does.
    device_file: str | None = None

    #: For `iree-compile`. "{target}" stands for the target's name.
    compiler_flags: tuple[str, ...]
    #: The backend and the format by which IREE's HAL knows an executable of Triton's kernels.
    executable_target: tuple[str, str]
    #: What Triton compiles to, unless the target gets machine code.
    object_kind: str

    #: Whether command buffers run in the order of their submission, with no semaphore between them.
    #: Then the host can queue a step ahead, and can poll staging memory for its end.
    runs_in_order = False

    def __init__(self, index: int | None = None) -> None:
        #: Which of the visible devices this is. None is the one that tank would choose.
        self.index = index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Driver) and other.label == self.label

    def __hash__(self) -> int:
        return hash(self.label)

    @property
    def label(self) -> str:
        """The device as --devices names it."""
        return f"{self.name}:{self.index or 0}"

    def present(self) -> list[Driver]:
        """All visible devices of this driver."""
        devices = (type(self)(index) for index in itertools.count())
        return list(itertools.takewhile(lambda device: device.present_target(), devices))

    def target_among(self, targets: Sequence[str]) -> str | None:
        """The target that suits this device best, of those that it can run."""
        present = self.present_target()
        own = (target for target in targets if present and target.startswith(self.target_prefix))
        runnable = [target for target in own if self.can_run(target, str(present))]
        return present if present in runnable else next(iter(runnable), None)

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

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        """The context in which a thread sleeps until the device is done."""
        return contextlib.nullcontext()

    def enter(self) -> None:
        """Makes the device usable from the calling thread."""

    def notes(self) -> Iterator[str]:
        """What `tank doctor` points out about the present device."""
        yield from ()
