"""Refuses a model that does not fit. Each piece of advice is planned first, and given only if it fits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..bundle.manifest import Parameter
from ..bundle.sections import Sections
from ..errors import DeviceError
from .options import DeviceOptions
from .plan import Memory, Placement
from .planner import Planner

#: The bits that a weight of a block takes with its scales, rounded up.
_SCHEMES = {"fp8": 8.1, "int4": 4.7}
#: --quant leaves these as they are.
_OUTSIDE_BLOCKS = ("token_embd", "output")
_MOST_GPUS = 16


def require_fit(planner: Planner, parameters: Mapping[str, Parameter], name: object) -> Placement:
    placement = planner.plan()
    if problem := refusal(planner, placement, parameters):
        raise DeviceError(f"The model in {name} {problem}")
    return placement


def refusal(planner: Planner, placement: Placement, parameters: Mapping[str, Parameter]) -> str | None:
    """Says why the model does not fit and what would help, or returns None if it fits."""
    if not (shortages := placement.shortages(with_activations=not placement.is_whole)):
        return None
    tried = "" if placement.is_whole else f" with {placement.in_words()}"
    remedies = [words for words, other in _alternatives(planner, parameters) if other.fits()]
    advice = f"It would fit {'; or '.join(remedies)}." if remedies else "Use a machine with more memory."
    return f"does not fit{tried}: it {'; it '.join(shortages)}. {advice}"


def _alternatives(planner: Planner, parameters: Mapping[str, Parameter]) -> Iterator[tuple[str, Planner]]:
    options, first = planner.options, planner.devices[0]
    if options.layer_split:
        yield "without --layer-split", replace(planner, options=replace(options, layer_split=()))
    if options.host_experts is not None:
        yield "with --host-experts auto", replace(planner, options=replace(options, host_experts=None))
    if any(device.withheld for device in planner.devices):
        whole = [device._replace(free=device.free + device.withheld) for device in planner.devices]
        yield "without --gpu-memory", replace(planner, devices=whole)
    if planner.kv_pages:
        yield "without --kv-pages", replace(planner, kv_pages=None)
    for scheme, bits in _SCHEMES.items():
        sections = _quantized(planner, parameters, bits)
        if sections and (smaller := replace(planner, sections=sections)).fits():
            yield f"if built with --quant {scheme}", smaller
            break
    if not all(device.is_gpu for device in planner.devices):
        return
    names = [device.name for device in planner.devices]
    devices = [*planner.devices, Memory("cpu", False, first.host_free, first.host_free, first.host)]
    shared = replace(planner, devices=devices, options=DeviceOptions((*names, "cpu")))
    yield f"slowly with --devices {','.join(names)},cpu, if built with cpu as a second --target", shared
    for count in range(len(names) + 1, _MOST_GPUS + 1):
        gpus = [first._replace(name=f"gpu{i}") for i in range(count)]
        more = replace(planner, devices=gpus, options=DeviceOptions(tuple(gpu.name for gpu in gpus), (), 0))
        if more.fits():
            yield f"on {count} such GPUs", more
            break


def _quantized(planner: Planner, parameters: Mapping[str, Parameter], bits: float) -> Sections | None:
    """Estimates the sizes with so many bits for each weight of a block. Returns None if none would shrink."""
    model, sections = planner.model, planner.sections
    fixed = {name: each.nbytes for name, each in parameters.items() if name.startswith(_OUTSIDE_BLOCKS)}
    weights = model.parameters - model.vocab_size * model.width
    factor = weights * bits / 8 / (sum(each.nbytes for each in parameters.values()) - sum(fixed.values()))
    if not 0 < factor < 0.9:
        return None
    segments = []
    for segment in sections.segments:
        kept = sum(fixed.get(name, 0) for name in segment.offsets)
        segments.append(replace(segment, size=kept + int(factor * (segment.size - kept))))
    return replace(sections, segments=tuple(segments))
