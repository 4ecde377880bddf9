"""From a trace of transformers' model to a `TracedConfig`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ... import ops
from ...layers.rope import RopeConfig
from ...layers.traced import (
    ACTIVATIONS,
    ROWS,
    Attend,
    ChosenExperts,
    Compute,
    Lookup,
    Normalize,
    Product,
    Section,
    Statement,
)
from ...model.traced import PREFIX, TracedConfig
from ...tensor_names import WEIGHT
from ...tracing.folding import fold_plain
from ...tracing.graph import Input, Node, Ref, live, map_refs
from ...tracing.patterns import NO_PAIR, operands, parameter_of
from .fusing import Fuser
from .modeling import Refusal, head_path
from .naming import Names, Origin
from .recording import Trace, record, stored_tensors
from .rotation import Rotations, at_positions
from .stand_ins import Boundary

_FIELDS = {
    Lookup: "lookup",
    Normalize: "normalize",
    Product: "product",
    Attend: "attend",
    ChosenExperts: "experts",
}


@dataclass(frozen=True)
class Traced:
    #: transformers' model, without weights.
    model: Any
    config: TracedConfig
    #: Where each tensor comes from, but for the stacks of experts.
    origins: dict[str, Origin]
    #: The module that attends, and the one that holds experts, by block.
    attention: dict[int, str]
    experts: dict[int, str]


def trace_model(model: Any) -> Traced:
    trace, stored = record(model), stored_tensors(model)
    recording = trace.recording
    nodes, sizes = live(recording.tracer.nodes, []), recording.tracer.sizes
    *streams, logits = (node.args[0] for node in nodes if isinstance(node.target, Boundary))
    if len({stream.shape for stream in streams}) > 1 or len({stream.value for stream in streams}) < len(
        streams
    ):
        raise Refusal("its layers do not pass one residual stream on")
    names, first_names = Names(model, stored, nodes), {id(t): name for name, t in reversed(stored.items())}
    table, head = (first_names.get(id(getattr(each, "weight", None))) for each in _ends(model))
    if not (table and head):
        raise Refusal("it has no embedding or no LM head")
    nodes += _hidden_section(nodes, trace, streams[-1])
    longest = min([recording.max_seq_len, *_table_lengths(nodes, trace)])
    nodes = Fuser(nodes, names, trace.tokens, Rotations(nodes, sizes, longest)).fuse(table, head)
    sections = list(_Writer(fold_plain(nodes, [], sizes)[0], names, len(streams)).sections())
    final = sections.pop() if len(sections) > len(streams) + 1 else None
    if not {"token_embd.weight", "output.weight"} <= names.origins.keys():
        raise Refusal("its embedding is not a lookup of the tokens, or its LM head is not a linear")
    if logits.shape[1] > len(stored[table]):
        raise Refusal("it has logits for tokens that its embedding lacks")

    attention = [each for section in sections for each in section.each(Attend)]
    windows = {each.layer: each.softmax.window for each in attention if each.softmax.window}
    config = TracedConfig(
        architecture=PREFIX + model.config.model_type,
        vocab_size=logits.shape[1],
        hidden_size=streams[0].shape[1],
        intermediate_size=streams[0].shape[1],
        layers=len(streams) - 1,
        heads=attention[0].heads,
        kv_heads=attention[0].kv_heads,
        head_dim=attention[0].head_dim,
        norm_eps=1.0,
        max_seq_len=longest,
        rope=RopeConfig(1.0, 2),
        tied_embeddings=table == head,
        window=max(windows.values(), default=0),
        windowed_layers=tuple(windows),
        sections=tuple(sections),
        final=final,
        paths=tuple(
            (own.removesuffix(WEIGHT), path) for own, path in names.linears(head_path(model)).items()
        ),
        gate_and_up_alternate=any(
            not model.get_submodule(at).is_concatenated for at in recording.experts.values()
        ),
    )
    return Traced(model, config, names.origins, recording.attention, recording.experts)


def _ends(model: Any) -> tuple[Any, Any]:
    return model.get_input_embeddings(), model.get_output_embeddings()


def _hidden_section(nodes: list[Node], trace: Trace, stream: Ref) -> list[Node]:
    """Returns a copy of the way from the last stream to the hidden states, so that each fuses by itself."""
    if not trace.hidden or trace.hidden.shape != stream.shape:
        return []
    start = max(i for i, node in enumerate(nodes[:-1]) if isinstance(node.target, Boundary)) + 1
    copies: dict[Node, Node] = {}

    def copied(ref: Ref) -> Ref:
        return replace(ref, node=copies.get(ref.node, ref.node))

    for node in nodes[start:-1]:
        copies[node] = own = copy.copy(node)
        own.args, own.kwargs = map_refs(node.args, copied), map_refs(node.kwargs, copied)
    # An entry point cannot return its argument, so a model without a last norm copies it.
    hidden = copied(trace.hidden)
    result = Node(
        torch.ops.aten.clone.default, [hidden], [stream.node.results[0]._replace(shape=stream.shape)]
    )
    last = result.result() if hidden.value == stream.value else hidden
    return [*copies.values(), result, Node(Boundary(""), [last], [], has_effects=True)]


def _table_lengths(nodes: list[Node], trace: Trace) -> Iterator[int]:
    """A table of positions may begin with rows that stand for none, and then ends before the config says."""
    for node in nodes:
        table, ids, *_ = operands(node, torch.ops.aten.embedding) or NO_PAIR
        if table and ids.numel == trace.tokens.numel and ids.value != trace.tokens.value:
            found = at_positions(nodes, trace.recording.tracer.sizes, ids, [0, 5])
            if found is not None and found[1] - found[0] == 5:
                yield table.shape[0] - int(found[0])


class _Writer:
    """Writes folded nodes as statements."""

    def __init__(self, nodes: list[Node], names: Names, streams: int) -> None:
        self.nodes, self.names, self.streams = nodes, names, streams
        self.labels = {
            node: f"t{i}" for i, node in enumerate(n for n in nodes if not isinstance(n.target, Input))
        }
        boundaries = [node for node in nodes if isinstance(node.target, Boundary)]
        wide = [
            (boundaries[streams], 0),
            *((node, 1) for node in nodes if isinstance(node.target, ChosenExperts)),
        ]
        #: Layers read these in the type of the activations. The logits and the experts' weights stay in f32.
        self.narrow = {
            ref.value
            for node in nodes
            for i, ref in enumerate(node.args)
            if not isinstance(node.target, ops.PlainTorch) and (node, i) not in wide
        }

    def label(self, ref: Ref) -> str:
        return ROWS if ref.node.target == Input(ROWS) else f"{self.labels[ref.node]}.{ref.position}"

    def sections(self) -> Iterator[Section]:
        ends = [i + 1 for i, node in enumerate(self.nodes) if isinstance(node.target, Boundary)]
        sections: list[Section] = []
        for start, end in itertools.pairwise([0, *ends]):
            *own, boundary = (node for node in self.nodes[start:end] if not isinstance(node.target, Input))
            statements = tuple(self._statement(node) for node in own)
            takes = sections[min(len(sections), self.streams) - 1].gives if sections else ""
            sections.append(Section(boundary.target.module, statements, takes, self.label(boundary.args[0])))
        borrowed = [_borrowed(section) for section in sections]
        if any(borrowed[self.streams :]):
            raise Refusal("its logits depend on more than the last layer's result")
        shared = set().union(*borrowed)
        for section in sections:
            written = (name for statement in section.statements for name in statement.writes)
            yield replace(section, keeps=tuple(name for name in written if name in shared))

    def _statement(self, node: Node) -> Statement:
        layer, writes = node.target, tuple(self.label(node.result(i)) for i in range(len(node.results)))
        reads = tuple(self.label(ref) for ref in node.args if not parameter_of(ref))
        if isinstance(layer, Attend) and layer.sinks:
            layer = replace(layer, sinks=self.names.add(Origin(layer.sinks), block=layer.layer))
        if not isinstance(layer, ops.PlainTorch):
            return Statement(reads, writes, **{_FIELDS[type(layer)]: layer})
        parameters = tuple(
            self.names.add(Origin(name)) if (name := parameter_of(ref)) else "" for ref in node.args
        )
        gives = (
            replace(port, dtype=ACTIVATIONS) if (node, i) in self.narrow else port
            for i, port in enumerate(layer.gives)
        )
        return Statement(reads, writes, compute=Compute(replace(layer, gives=tuple(gives)), parameters))


def _borrowed(section: Section) -> set[str]:
    """Returns what the section reads from earlier ones, besides the stream."""
    read = {section.gives, *(name for statement in section.statements for name in statement.reads)}
    return read - {
        section.takes,
        *(name for statement in section.statements for name in statement.writes),
    }
