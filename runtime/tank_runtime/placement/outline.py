"""Plans for a model that is not built yet."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..bundle.manifest import LanguageModel, Parameter
from ..bundle.sections import Sections
from ..errors import SourceError
from ..machine.drivers import device_named, find_gpu
from .advice import require_fit
from .devices import default_device, memories_of, memory_of, usable
from .options import DeviceOptions
from .planner import Planner

#: No build makes a source larger by more than this, so one that is small enough needs no plan.
_MOST_GROWTH = 16


@dataclass(frozen=True)
class Outline:
    """All that the planner needs of a model."""

    model: LanguageModel
    parameters: Mapping[str, Parameter]
    targets: tuple[str, ...]
    #: For a source this traces the forward pass, which takes seconds.
    sections: Callable[[], Sections]
    #: The last stage holds these too.
    tower_bytes: int = 0

    def planner(self, options: DeviceOptions, kv_pages: int | None = None, imagined: bool = False) -> Planner:
        """With `imagined`, a GPU that is absent counts as having `options.gpu_memory`."""
        devices = usable(options, default_device(self.targets), self.targets, imagined)
        return Planner(
            self.model,
            self.sections(),
            memories_of(devices, options.gpu_memory),
            options,
            kv_pages,
            self.tower_bytes,
        )


def with_target(build_options: Mapping[str, Any], options: DeviceOptions) -> dict[str, Any]:
    """Unless a target is given, a source is built for the devices that are named."""
    if not options.devices or build_options.get("target") not in (None, "auto"):
        return dict(build_options)
    devices = map(device_named, options.devices)
    targets = dict.fromkeys(device.present_target() or device.typical_target for device in devices)
    return {**build_options, "target": ",".join(targets)}


def built_for(
    builder: Any, source: str, build_options: Mapping[str, Any], options: DeviceOptions, kv_pages: int | None
) -> Path:
    """Returns the source's bundle from the user's cache. One that would not fit is not built."""
    given = with_target(build_options, options)
    check = functools.partial(_refuse_early, builder, source, given, options, kv_pages)
    return Path(builder.cached_bundle(source, check, **given))


def _refuse_early(
    builder: Any, source: str, build_options: Mapping[str, Any], options: DeviceOptions, kv_pages: int | None
) -> None:
    names = (name.strip() for name in str(build_options.get("target") or "auto").split(","))
    driver = default_device([find_gpu() or "cpu" if name == "auto" else name for name in names])
    is_plain = replace(options, gpu_memory=None) == DeviceOptions()
    surely_fits = memory_of(driver, options.gpu_memory).free // _MOST_GROWTH if is_plain else 0
    try:
        outline: Outline | None = builder.outline(source, build_options, surely_fits)
    except SourceError:
        return  # Either the build says the same of the real files, or only the preview was at fault.
    # Without the device, loading will say what is missing.
    if outline and (options.devices or default_device(outline.targets).target_among(outline.targets)):
        require_fit(outline.planner(options, kv_pages), outline.parameters, source)
