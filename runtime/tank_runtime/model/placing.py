"""Plans where a bundle's model goes on this machine, and loads it there."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..bundle.file_names import VMFB
from ..bundle.manifest import Manifest
from ..bundle.sections import Sections
from ..device.pipeline import LocalStage, Pipeline
from ..device.program import check_hardware, read_sections
from ..device.session import Session
from ..device.stage import Assignment, Stage
from ..device.weights import Weights, compiled_of
from ..errors import BundleError
from ..machine import hardware
from ..machine.driver import Driver
from ..placement.advice import require_fit
from ..placement.devices import default_device, memories_of, usable
from ..placement.options import DeviceOptions
from ..placement.plan import Placement
from ..placement.planner import Planner


def devices_for(folder: Path, manifest: Manifest, options: DeviceOptions) -> list[Driver]:
    """Those that the options name, or else those that the model may take. Refuses one that cannot run it."""
    # This also refuses a driver that only a later release knows.
    first = compiled_of(folder, manifest).runs_on
    default = default_device(manifest.targets) if manifest.also_compiled else first
    devices = usable(options, default, manifest.targets)
    for device in devices:
        check_hardware(compiled_of(folder, manifest.on(device)), folder, driver=device)
    return devices


def sections_in(folder: Path, manifest: Manifest) -> Sections:
    compiled_of(folder, manifest)
    if (sections := read_sections(folder / VMFB)) is None:
        raise BundleError(
            f"{folder} cannot be split by layer, as it is from an earlier release, lacks tank's kernels or "
            f"lacks the entry point `streams`. Build it again with `tank build {folder} -o NEW`."
        )
    return sections


def open_session(
    folder: Path,
    manifest: Manifest,
    options: DeviceOptions,
    kv_pages: int | None,
    spare: int,
    threads: int | None,
    seed: int | None,
) -> Session:
    """`spare` is the size of a draft's and a tower's weights, which are loaded afterwards."""
    assert manifest.model
    devices, placement = devices_for(folder, manifest, options), None
    must_split = len(options.devices) > 1 or len(options.layer_split) > 1 or options.host_experts
    memories = memories_of(devices[:1], options.gpu_memory)
    if sections := sections_in(folder, manifest) if must_split else read_sections(folder / VMFB):
        planner = Planner(manifest.model, sections, memories, options, kv_pages, spare)
        # Asking a GPU for its free memory makes a context there, so the others are left alone if one will do.
        if must_split or not planner.fits_whole():
            planner = replace(planner, devices=memories_of(devices, options.gpu_memory))
            placement = require_fit(planner, manifest.parameters, folder)
    if placement is None or placement.is_whole:
        session = Session(
            folder, manifest.on(devices[0]), threads=threads, random_weights=seed, driver=devices[0]
        )
        session.withheld = memories[0].withheld
        return session
    chose_experts = options.host_experts is None and any(each.host_experts for each in placement.stages)
    if chose_experts or not must_split:
        few = "its GPUs" if must_split else "one GPU"
        print(f"The model is too large for {few}, so it has {placement.in_words()}.", file=sys.stderr)
    return _load_stages(folder, manifest, placement, devices, threads, seed)


def assignments(placement: Placement, threads: int | None) -> list[Assignment]:
    """Each stage on a CPU gets `threads`."""
    bounds = (0, *(each.layers.stop for each in placement.stages))
    return [
        Assignment(
            bounds, i, each.host_experts, None if each.device.is_gpu else threads, each.device.withheld
        )
        for i, each in enumerate(placement.stages)
    ]


def _load_stages(
    folder: Path,
    manifest: Manifest,
    placement: Placement,
    devices: Sequence[Driver],
    threads: int | None,
    seed: int | None,
) -> Session:
    if (on_cpu := sum(not each.device.is_gpu for each in placement.stages)) > 1:
        threads = max(1, (threads or min(64, hardware.cpu_count())) // on_cpu)
    weights = Weights(folder, manifest, seed, in_place=on_cpu > 0)
    *first, last = zip(devices, assignments(placement, threads), strict=False)
    if not first:
        return Stage(folder, manifest, *last, weights)
    earlier = [LocalStage(Stage(folder, manifest, *each, weights)) for each in first]
    pipeline = Pipeline(folder, manifest, *last, weights, earlier)
    pipeline.join(last[0].label)
    return pipeline
