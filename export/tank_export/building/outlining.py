"""What a build would give, as far as placing it on devices goes. No weights are downloaded or read."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.preview import previewed
from sharktank_like.sources.source import Code
from tank_runtime.bundle.sections import Sections
from tank_runtime.placement.outline import Outline

from ..trace.programs import language_program
from .describing import describe_model, describe_parameters, describe_tower_parameters
from .options import parse_options
from .plan import make_plan


def outline(name: str, given: Mapping[str, Any], least_bytes: int) -> Outline | None:
    """Returns None for a source that is not a language model, or whose weights take under `least_bytes`."""
    options = parse_options(given)
    with previewed(name, options.pop("revision", None), Code.of(options)) as source:
        if source.is_encoder or source.is_draft_head:
            return None
        if (
            source.path.suffix != ".toml"
            and sum(file.stat().st_size for file in source.files()) < least_bytes
        ):
            return None
        plan = make_plan(source, options, compiled=True)
    config = replace(plan.checkpoint.config, max_seq_len=plan.max_seq_len)
    model = Transformer(replace(plan.checkpoint, config=config, has_weights=False), plan.numerics)
    sections = functools.partial(_sections, model)
    tower = describe_tower_parameters(plan.checkpoint.tower).values()
    return Outline(
        describe_model(model, ()),
        describe_parameters(plan.checkpoint),
        plan.target.names,
        sections,
        sum(each.nbytes for each in tower),
    )


def _sections(model: Transformer) -> Sections:
    from ..lowering.direct import entry_points_of
    from ..lowering.sections import DIVIDED, sections_of

    program = language_program(model, ())
    divided = {DIVIDED[0]: program.entry_points[DIVIDED[0]]}
    return sections_of(entry_points_of(program._replace(entry_points=divided)))
