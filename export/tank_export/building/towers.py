"""A tower in a build: the type of its weights, and what the manifest says of it."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from sharktank_like.layers import Layer
from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.model.tower import POSITIONS, Tower, TowerModel
from sharktank_like.quantize import ranges
from sharktank_like.sources.towers import unless_unreadable
from tank_runtime.bundle import tower as described
from tank_runtime.errors import SourceError
from tank_runtime.media.processors import processor_for
from tank_runtime.media.processors.gemma import SOFT_TOKENS


def with_usable_tower(checkpoint: Checkpoint) -> Checkpoint:
    """Leaves out a tower whose pictures the runtime could not prepare as the checkpoint asks."""

    def checked() -> Tower:
        description = describe_tower(checkpoint)
        assert checkpoint.tower and description
        processor_for(description)
        return checkpoint.tower

    return replace(checkpoint, tower=unless_unreadable(checked)) if checkpoint.tower else checkpoint


def cast_tower(checkpoint: Checkpoint, dtype: str) -> Checkpoint:
    """Tensor cores want matrices in the type of 16-bit activations. With f32 ones, any type is exact."""
    if (tower := checkpoint.tower) is None or dtype == "f32":
        return checkpoint
    narrowed = {
        name: tensor.map(functools.partial(ranges.narrow, name=f"the tower's {name}", dtype=dtype), dtype)
        for name, tensor in tower.tensors.items()
        if len(tensor.type.shape) == 2 and name != POSITIONS and tensor.type.dtype != dtype
    }
    return replace(checkpoint, tower=replace(tower, tensors=tower.tensors | narrowed))


def describe_tower(checkpoint: Checkpoint) -> described.Tower | None:
    if (tower := checkpoint.tower) is None:
        return None
    config, text = tower.config, checkpoint.config
    attention, use = config.attention(0), config.use
    tables = {*text.embedding_tables, text.lm_head_name}
    row_weights = text.parameter_counts()[1] - sum(math.prod(text.matrices()[name]) for name in tables)
    attention_weights, mlp_weights = (
        sum(math.prod(shape) for layer in sublayer.each(Layer) for shape in layer.weights().values())
        for sublayer in config.block(0)
    )
    return described.Tower(
        kind=config.processor or config.architecture,
        token_id=config.token_id,
        patch_size=config.patch_size,
        merge=config.merge,
        image_size=config.positions * config.patch_size if config.has_fixed_size else 0,
        processor=tower.processor,
        filler_id=config.filler_id,
        most_tokens=_most_tokens(tower),
        three_axes=bool(use.sections),
        two_way=bool(use.two_way),
        layers=config.layers,
        taps=config.taps,
        width=config.hidden_size,
        rope_width=2 * len(config.rope.frequencies),
        kv_width=2 * attention.kv_heads * attention.head_dim,
        page_size=TowerModel.PAGE_SIZE,
        attention_cost=attention_weights / row_weights,
        mlp_cost=mlp_weights / row_weights,
        pair_cost=2 * attention.heads * attention.head_dim / row_weights,
    )


def _most_tokens(tower: Tower) -> int:
    config = tower.config
    if config.has_fixed_size:
        return (config.positions // config.merge) ** 2
    if config.processor != "gemma4":
        return 0
    most = tower.processor.get("max_soft_tokens", SOFT_TOKENS)
    if not isinstance(most, int) or not 1 <= most * config.merge <= config.positions:
        raise SourceError(
            f"The image processor's max_soft_tokens is {most!r:.60}, which the tower cannot take."
        )
    return most
