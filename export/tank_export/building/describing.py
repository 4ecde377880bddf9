"""A model as its manifest describes it, and as shortfin's config does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from sharktank_like.drafters.base import TARGET_IDS
from sharktank_like.families.registry import REGISTERED, find_family
from sharktank_like.formats.base import SmallFloat
from sharktank_like.layers import DeltaNet, Experts
from sharktank_like.layers.base import Layer, SeededSize
from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.model.config import ModelConfig
from sharktank_like.model.tower import Tower
from sharktank_like.model.traced import TracedConfig
from sharktank_like.model.transformer import Transformer
from sharktank_like.tensor_names import BIAS, CODES, ORDER, SCALE, WEIGHT
from sharktank_like.tensors import DTYPES, FP8
from tank_runtime.bundle.file_names import TOWER_PREFIX
from tank_runtime.bundle.manifest import LanguageModel, LoraOrder, LoraSite, Parameter, Pool, Seeding

from .towers import describe_tower

#: shortfin allocates this many pages, unless its operator asks for another number.
_SHORTFIN_PAGES = 512


def describe_parameters(checkpoint: Checkpoint) -> dict[str, Parameter]:
    shapes = checkpoint.config.matrices()
    typical = {
        name + SCALE: form.grouped.typical_runs(shapes[name][1], form.group)
        for name, form in checkpoint.formats.items()
        if form.group
    }
    words = {name + CODES: form.in_words() for name, form in checkpoint.formats.items()}
    seedings = _seedings(checkpoint)
    return {
        name: Parameter(
            tensor.type.shape, tensor.type.dtype, typical.get(name, ()), words.get(name, ""), seedings[name]
        )
        for name, tensor in checkpoint.tensors.items()
    }


def describe_tower_parameters(tower: Tower | None) -> dict[str, Parameter]:
    if tower is None:
        return {}
    seedings = _wide_seedings(tower.config, tower.config.shapes, tower.config.layers)
    return {
        TOWER_PREFIX + name: Parameter(tensor.type.shape, tensor.type.dtype, seeding=seedings[name])
        for name, tensor in tower.tensors.items()
    }


def _wide_seedings(root: Layer, shapes: Mapping[str, tuple[int, ...]], blocks: int) -> dict[str, Seeding]:
    """How to draw the unquantized tensors, at the sizes that the layers declare."""
    sizes = defaultdict[str, SeededSize](SeededSize)
    for layer in root.each(Layer):
        sizes |= layer.seeded_sizes(blocks)
    seedings = {}
    for name, shape in shapes.items():
        size = SeededSize(0.1, centered=True) if name.endswith(BIAS) else sizes[name.removesuffix(WEIGHT)]
        kind: Any = "normal" if size.centered or len(shape) > 1 else "uniform"
        seedings[name] = Seeding(kind, size.gain / shape[1] ** 0.5 if len(shape) > 1 else size.gain)
    return seedings


def _seedings(checkpoint: Checkpoint) -> dict[str, Seeding]:
    """Joins the sizes that the layers declare with what each matrix's format says of its codes."""
    network = checkpoint.config.network
    # What no layer lists is a scale of activations or of the cache.
    seedings = dict.fromkeys(checkpoint.tensors, Seeding("constant", 1 / 16))
    seedings |= _wide_seedings(network, network.shapes, len(network.blocks))
    for owner, (_, inputs) in checkpoint.config.matrices().items():
        spread, stored = seedings[owner + WEIGHT].size, checkpoint.weight_format(owner).stored
        seedings |= {owner + ORDER: Seeding("indices", inputs), owner + CODES: Seeding("bits")}
        seedings[owner + SCALE] = Seeding("scales", round(spread * inputs**0.5, 12))
        if isinstance(stored, SmallFloat):
            seedings[owner + SCALE] = Seeding("uniform", spread / stored.seeded_rms)
            if stored.dtype in FP8:
                seedings[owner + CODES] = Seeding("normal", stored.seeded_rms)
    if TARGET_IDS in checkpoint.tensors:
        seedings[TARGET_IDS] = Seeding("indices", checkpoint.tensors[TARGET_IDS].type.shape[0])
    return seedings


def shortfin_config(model: LanguageModel) -> dict[str, Any]:
    """shortfin refuses a key that it does not know."""
    cache = model.pools[0]
    return {
        "module_name": "module",
        "module_abi_version": 1,
        "max_seq_len": model.max_seq_len,
        "attn_head_dim": cache.head_dim,
        "prefill_batch_sizes": list(model.batch_sizes),
        "has_prefill_position": False,
        "decode_batch_sizes": list(model.batch_sizes),
        "transformer_block_count": len(model.cached_layers),
        "logits_normalization": "none",
        "top_k": None,
        "paged_kv_cache": {
            "attention_head_count_kv": cache.kv_heads,
            "block_seq_stride": cache.page_size,
            "device_block_count": _SHORTFIN_PAGES,
            "kv_cache_dtype": str(DTYPES[cache.dtype]).removeprefix("torch."),
            "paged_kv_block_size_elements_per_device": [model.tensors[0][0]],
        },
    }


def _pools(model: Transformer) -> Iterator[Pool]:
    layout, size = model.layout, model.numerics.page_size
    for i, (need, layers) in enumerate(layout.paged.items()):
        parts = layout.pool_parts[need]
        yield Pool(
            f"kv{i or ''}", "latent" if need.latent else "paged_kv", model.numerics.kv_dtype, size,
            tuple(layers), need.kv_heads, need.head_dim, window=need.window, parts=parts,
            spare_layers=parts * layout.part_elements // need.elements - len(layers),
        )  # fmt: skip
    for i, (state, layers) in enumerate(layout.recurrent.items(), len(layout.paged)):
        yield Pool(
            f"state{i}", "recurrent", "f32", size, tuple(layers), state.heads, state.head_dim, state.elements
        )


def lora_sites(config: ModelConfig) -> dict[str, LoraSite]:
    sites, paths = config.network.lora_sites, dict(config.paths) if isinstance(config, TracedConfig) else {}
    if family := REGISTERED.get(config.architecture):
        paths = {name: family.source_name(name + WEIGHT).removesuffix(WEIGHT) for name in sites}
    return {name: LoraSite(*site, paths.get(name, "")) for name, site in sites.items()}


def lora_order(config: ModelConfig) -> LoraOrder:
    if isinstance(config, TracedConfig):
        return LoraOrder(gate_and_up_alternate=config.gate_and_up_alternate)
    if (family := find_family(config.architecture)) is None:
        return LoraOrder()
    tiled = next((net for net in config.network.each(DeltaNet) if net.tiled), None)
    return LoraOrder(
        torchtune_head_dim=config.head_dim if family.torchtune_interleaves else 0,
        gate_and_up_alternate=family.gate_and_up_alternate,
        tiled_heads=(tiled.key_heads, tiled.value_heads, tiled.value_dim) if tiled else None,
        key_heads=next((net.key_heads for net in config.network.each(DeltaNet)), 0),
    )


def describe_model(model: Transformer, batch_sizes: tuple[int, ...]) -> LanguageModel:
    config = model.config
    parameters, active = config.parameter_counts()
    return LanguageModel(
        architecture=config.architecture,
        vocab_size=config.vocab_size,
        heads=config.heads,
        max_seq_len=config.max_seq_len,
        eos_token_ids=config.eos_token_ids,
        batch_sizes=batch_sizes,
        pools=tuple(_pools(model)),
        lora_sites=lora_sites(config),
        lora_order=lora_order(config),
        rope_switch=config.rope.table().switch_length,
        windowed_layers=len(set(config.windowed_layers) & set(config.network.cached_layers)),
        window=config.window,
        parameters=parameters,
        active_parameters=active,
        width=config.hidden_size,
        layers=config.layers,
        tower=describe_tower(model.checkpoint),
        chosen_share=next((e.routing.chosen / e.routing.experts for e in config.network.each(Experts)), 1.0),
    )
