"""Chooses the layers at which one stage ends and the next begins."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence

from ..bundle import sizing
from ..bundle.manifest import LanguageModel
from ..bundle.paging import layer_bytes
from ..bundle.sections import Sections, Segment
from ..errors import OptionError
from .plan import Memory

#: A value for a range of layers, from its first up to its end.
Measure = Callable[[int, int], float]


def as_given(sections: Sections, split: Sequence[int]) -> list[range]:
    """Numbers that add up to the layers are taken as they are. Others are shares."""
    require_cuts(sections, len(split))
    wanted = [total * sections.layers / sum(split) for total in itertools.accumulate(split, initial=0)]
    if sum(split) == sections.layers and (wrong := set(wanted[1:-1]) - set(sections.cuts)):
        raise OptionError(
            f"--layer-split would start a stage with layer {min(wrong):.0f}, which shares state with an "
            f"earlier one. A stage can start with {', '.join(map(str, sections.cuts))}."
        )
    return _best(sections, len(split), lambda stage, first, end: -abs(end - wanted[stage + 1]))


def by_memory(
    model: LanguageModel,
    sections: Sections,
    devices: Sequence[Memory],
    host_layers: Collection[int],
    pages: int,
    spare: int,
) -> list[range]:
    """GPUs alone leave the most pages. Beside a CPU they take what leaves `pages`. CPUs share the work."""
    require_cuts(sections, len(devices))

    def on_gpu(segment: Segment) -> int:
        in_host = segment.layers[0] in host_layers if segment.kind == "experts" else segment.kind == "table"
        return 0 if host_layers and in_host else segment.size

    weights = _summed(sections, on_gpu)
    page_ends = list(itertools.accumulate((layer_bytes(model, i) for i in range(sections.layers)), initial=0))
    # A tied table is multiplied only in the last layer that has it.
    shares, reads = {"dense": 1.0, "experts": model.chosen_share, "table": 0.0}, [0.0] * (sections.layers + 1)
    for segment in (each for each in sections.segments if each.layers):
        reads[segment.layers[-1] + 1] += segment.size * shares[segment.kind]
    work_ends, has_cpu = list(itertools.accumulate(reads)), not all(device.is_gpu for device in devices)
    activations = sizing.activation_bytes(model, sizing.step_size(not has_cpu, bool(host_layers)))

    def merit(stage: int, first: int, end: int) -> float:
        if not (device := devices[stage]).is_gpu:
            return (work_ends[first] - work_ends[end]) / work_ends[-1]
        free = device.free / sum(each.name == device.name for each in devices)
        left = int(free - weights(first, end) - spare * (stage == len(devices) - 1))
        if left < activations:
            return left - activations - 2
        held = sizing.gpu_cache_bytes(left) / max(page_ends[end] - page_ends[first], 1)
        return min(0, held / pages - 1) * 1e-3 - (held < pages) if has_cpu else held

    return _best(sections, len(devices), merit)


def _summed(sections: Sections, size: Callable[[Segment], int]) -> Measure:
    """Adds up the segments that a range of layers reads. Few are read by more than one layer."""
    own, shared = [0] * (sections.layers + 1), []
    for segment in sections.segments:
        if len(segment.layers) == 1:
            own[segment.layers[0] + 1] += size(segment)
        elif segment.layers:
            shared.append((segment.layers, size(segment)))
    ends = list(itertools.accumulate(own))
    return lambda first, end: (
        ends[end] - ends[first] + sum(n for layers, n in shared if any(first <= i < end for i in layers))
    )


def _best(sections: Sections, count: int, merit: Callable[[int, int, int], float]) -> list[range]:
    """Returns the ranges whose worst stage is best. Among equals the next worst decides, and so on."""

    @functools.cache
    def rest(stage: int, first: int) -> tuple[list[float], list[range]]:
        if stage == count - 1:
            return [merit(stage, first, sections.layers)], [range(first, sections.layers)]
        best: tuple[list[float], list[range]] = [-math.inf], []
        for end in (cut for cut in sections.cuts if cut > first):
            merits, ranges = rest(stage + 1, end)
            if (merits := sorted([merit(stage, first, end), *merits])) > best[0] and ranges:
                best = merits, [range(first, end), *ranges]
        return best

    return rest(0, 0)[1]


def require_cuts(sections: Sections, stages: int) -> None:
    if stages > (most := len(sections.cuts) + 1):
        why = f"it has {most} layers" if most == sections.layers else "layers that share state stay together"
        raise OptionError(f"This model can be split into at most {most} stages, not {stages}: {why}.")
