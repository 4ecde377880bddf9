"""Where a program finds its parameters: in the mapped file on a CPU, and in segments of memory on a GPU."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence

from ..kernels.recorder import Backend
from ..templates import quoted, render
from .body import Body
from .graph import EntryPoint
from .memory import Place, byte_size
from .sections import distinct, segments_of

_SEGMENTS = "!util.list<!hal.buffer>"


class Parameters:
    def __init__(self, entries: Sequence[EntryPoint], backend: Backend) -> None:
        self._copied, self._segment_of = backend.copies_parameters, segments_of(entries, backend.adjacent)
        self.segments = distinct(self._segment_of)
        index = {id(segment): i for i, segment in enumerate(self.segments)}
        self.places = {
            value: Place(f"#{index[id(segment)]}", segment.offsets[str(value.parameter)])
            if self._copied
            else Place(f"@parameter{i}")
            for i, (value, segment) in enumerate(self._segment_of.items())
        }

    def declarations(self) -> str:
        """The globals that hold the parameters, and the code that fills them."""
        if not self.places:
            return ""
        *starts, total = itertools.accumulate((segment.size for segment in self.segments), initial=0)
        placed = list(zip(self.segments, starts, strict=True))
        offsets = {name: start + at for segment, start in placed for name, at in segment.offsets.items()}
        body, pieces = Body(), []
        for value in self.places:
            name = body.define(f"util.buffer.constant : !util.buffer = {quoted(value.parameter)}")
            size = body.index(byte_size(value.dtype, value.shape))
            target = f": !hal.buffer{{{size}}}"
            if self._copied:
                target = (
                    f"-> %parameters[{body.index(offsets[str(value.parameter)])} for {size}] : !hal.buffer"
                )
            pieces.append(f"%scope::{name}[%start] {target}")
        shared = {"constants": body, "pieces": ",\n    ".join(pieces)}
        if self._copied:
            placing = Body()
            for i, (segment, start) in enumerate(placed):
                given = f"{placing.index(i)}, %parameters, {placing.indices([start, segment.size])}"
                placing.line(f"util.call @tank.place({given}) : (index, !hal.buffer, index, index) -> ()")
            shared |= {"placing": placing, "offsets": quoted(json.dumps(offsets))}
            return render(__file__, "copied_parameters.mlir", count=len(placed), bytes=total, **shared)
        buffers = [place.buffer for place in self.places.values()]
        shared["globals"] = "\n".join(f"util.global private {buffer} : !hal.buffer" for buffer in buffers)
        stores = (f"  util.global.store %mapped#{i}, {each} : !hal.buffer" for i, each in enumerate(buffers))
        return render(
            __file__, "mapped_parameters.mlir", count=len(buffers), stores="\n".join(stores), **shared
        )


def buffer_of(body: Body, place: Place) -> str:
    """Returns the SSA value of a place's buffer."""
    if place.buffer.startswith("#"):
        segments = body.pure(f"util.global.load @segments : {_SEGMENTS}")
        return body.pure(f"util.list.get {segments}[{body.index(int(place.buffer[1:]))}] : {_SEGMENTS}")
    is_global = place.buffer.startswith("@")
    return body.define(f"util.global.load {place.buffer} : !hal.buffer") if is_global else place.buffer
