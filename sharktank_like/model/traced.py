"""The config of a model whose blocks were traced from transformers' code."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..layers import Network
from ..layers.traced import ROWS, Section, Statement, TracedNetwork
from .config import ModelConfig

#: The `architecture` of such a model is this and its `model_type`.
PREFIX = "transformers:"


@dataclass(frozen=True)
class TracedConfig(ModelConfig):
    """Of the shared settings only the sizes mean something. The sections hold the rest, such as RoPE."""

    #: The embedding, each block, and the way from the last block to the logits.
    sections: tuple[Section, ...] = ()
    #: The way from the last block to the hidden states.
    final: Section | None = None
    #: Each linear, and the path of its module in transformers, which is what adapters call it.
    paths: tuple[tuple[str, str], ...] = ()
    #: Whether the rows of gate and up alternate in transformers' stacks of experts.
    gate_and_up_alternate: bool = False

    def build_network(self) -> Network:
        embedding, *blocks, head = self.sections
        head = replace(head, statements=tuple(map(self._tied, head.statements)))
        return TracedNetwork(embedding, tuple((block,) for block in blocks), self.final, head)

    def _tied(self, statement: Statement) -> Statement:
        if not (product := statement.product) or product.projection.name != "output":
            return statement
        matrices = tuple(replace(each, tied_to=self.lm_head_name) for each in product.projection.matrices)
        return replace(
            statement, product=replace(product, projection=replace(product.projection, matrices=matrices))
        )

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if len(self.sections) != self.layers + 2:
            yield f"there are {len(self.sections)} sections for {self.layers} layers"
        kept = {ROWS}
        for section in (*self.sections, *filter(None, [self.final])):
            known = kept | {section.takes}
            for statement in section.statements:
                if sum(map(bool, list(vars(statement).values())[2:])) != 1 or set(statement.reads) - known:
                    yield f"a statement of {section.module} is damaged"
                known.update(statement.writes)
            if {section.gives, *section.keeps} - known:
                yield f"{section.module} lacks one of its results"
            kept.update(section.keeps)
