"""Divides a forward pass by layer, from what its calls read and write. No layer has to declare anything."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from sharktank_like import ops
from tank_runtime.bundle.sections import Carried, Sections, Segment, StateUse

from .graph import Call, EntryPoint, Value
from .memory import ALIGNMENT, byte_size

#: These entry points return the logits, and then the stream before each layer and after the last.
DIVIDED = ("streams", "streams_lora", "streams_pictures", "streams_pictures_lora")


class Division:
    """The calls of one of the `DIVIDED` entry points by layer, and what passes between the layers."""

    def __init__(self, entry: EntryPoint) -> None:
        first_use: dict[Value, int] = {}
        for i, call in enumerate(entry.calls):
            for value in _tensors(call):
                first_use.setdefault(value, i)
        streams = [value for value, _ in entry.results[1:]]
        starts = [first_use[stream] + 1 for stream in streams[1:-1]]
        self.calls: list[list[Call]] = [[] for _ in streams[1:]]
        #: The layers that use each tensor, in order.
        self.users: dict[Value, list[int]] = defaultdict(list)
        #: The same for each layer's state, by `state_key`.
        self.states: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for i, call in enumerate(entry.calls):
            self.calls[layer := bisect.bisect_right(starts, i)].append(call)
            for value in _tensors(call):
                self.users[value].append(layer)
            if key := state_key(call):
                self.states[key].append(layer)

        self._pools = [
            value for value, mutable in zip(entry.arguments, entry.mutable, strict=True) if mutable
        ]
        self._joined = [range(users[0] + 1, users[-1] + 1) for users in self.states.values()]
        self.carried: dict[Value, Carried] = {}
        #: Those of `carried` that are not results. `record_layers` takes a buffer for each.
        self.extra: list[Value] = []
        for value, (made, *_, last_read) in ((v, users * 2) for v, users in self.users.items()):
            if value.parameter or value in entry.arguments or (made == last_read and value not in streams):
                continue
            row_bytes = byte_size(value.dtype, value.shape[1:])
            if value.shape[:1] != streams[0].shape[:1] or not isinstance(row_bytes, int) or row_bytes % 4:
                self._joined.append(range(made + 1, last_read + 1))
                continue
            name = f"stream.{streams.index(value)}" if value in streams else f"carried.{len(self.extra)}"
            self.carried[value] = Carried(name, row_bytes, made, last_read)
            if value not in streams:
                self.extra.append(value)

    def sections(self, segments: Iterable[Segment]) -> Sections:
        layers = len(self.calls)
        cuts = (cut for cut in range(1, layers) if not any(cut in joined for joined in self._joined))
        states = (StateUse(self._pools.index(key[0]), at[0], at[-1]) for key, at in self.states.items())
        return Sections(layers, tuple(cuts), tuple(segments), tuple(self.carried.values()), tuple(states))


def state_key(call: Call) -> tuple[Any, ...] | None:
    """Calls with equal keys use the same layer's state. Each pool counts layers in a size of its own."""
    if "cache" not in call.operands:
        return None
    layers = getattr(getattr(call.op, "cache", None), "layers", None)
    return call.operands["cache"], layers, call.operands["layer"]


def segments_of(
    entries: Sequence[EntryPoint], adjacent: Callable[[ops.Op], list[list[str]]] = lambda op: []
) -> dict[Value, Segment]:
    """Gives each parameter its segment. `adjacent` is that of a backend, for the order within one."""
    divided = next((entry for entry in entries if entry.name in DIVIDED), None)
    users = Division(divided).users if divided else {}
    groups: list[list[Value]] = []
    kinds: dict[Value, set[str]] = defaultdict(set)
    for call in (call for entry in entries for call in entry.calls):
        groups += [[call.operands[name] for name in names] for names in adjacent(call.op)]
        for name, value in call.operands.items():
            if isinstance(value, Value) and value.parameter:
                groups.append([value])
                kinds[value].add(_kind(call.op, name))
    members: dict[tuple[Any, ...], list[list[Value]]] = defaultdict(list)
    seen: set[Value] = set()
    for group in (group for group in groups if group[0] not in seen):
        seen.update(group)
        kind, *others = set.union(*(kinds[value] for value in group))
        layers = sorted({layer for value in group for layer in users.get(value, ())})
        members[tuple(layers), "dense" if others else kind].append(group)

    found: dict[Value, Segment] = {}
    for (layers, kind), own in members.items():
        offsets, end = {}, 0
        for group in own:
            for value in group:
                offsets[str(value.parameter)] = end
                end += int(byte_size(value.dtype, value.shape))  # type: ignore[arg-type]
            end += -end % ALIGNMENT
        found |= dict.fromkeys(
            (value for group in own for value in group), Segment(layers, kind, end, offsets)
        )
    return found


def distinct(segments: dict[Value, Segment]) -> list[Segment]:
    """The segments in the order of their indices."""
    return list({id(segment): segment for segment in segments.values()}.values())


def sections_of(entries: Sequence[EntryPoint]) -> Sections:
    """What a VMFB of these entry points would say, but for the order of the parameters in a segment."""
    divided = next(entry for entry in entries if entry.name in DIVIDED)
    return Division(divided).sections(distinct(segments_of([divided])))


def _kind(op: ops.Op, operand: str) -> str:
    if isinstance(op, ops.Experts) and operand.endswith(("_weight", "_scale")):
        return "experts"
    return "table" if isinstance(op, ops.Embedding) else "dense"


def _tensors(call: Call) -> Iterator[Value]:
    return (value for value in call.operands.values() if isinstance(value, Value))
