"""Chooses the type of each matrix of a GGUF file: by a mix, by the user's patterns, or to fill a size."""

from __future__ import annotations

import heapq
import logging
import re
from collections.abc import Mapping, Sequence

from tank_runtime.errors import OptionError

from ..progress import progress
from ..quantize.layerwise import Sequences
from ..quantize.sensitivity import measure_effects
from ..tensors import UNQUANTIZED
from .gguf_blocks import WRITTEN
from .gguf_matrices import GgufTensors
from .gguf_mixes import bits_of, fitting, mix_types

_LOG = logging.getLogger(__name__)
#: `--target-size` chooses among the first types for rows in 256s, and among the second for other rows.
_CANDIDATES = (
    ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0"),
    ("iq4_nl", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"),
)


def by_kind(tensors: GgufTensors, kind: str | None) -> dict[str, str]:
    """`kind` is a float type or a mix. Without it, each matrix stays as the source has it."""
    if kind is None:
        return {name: tensors.own_type(name) for name in tensors.matrices}
    if kind in UNQUANTIZED:
        return dict.fromkeys(tensors.matrices, kind)
    config = tensors.checkpoint.config
    types = mix_types(kind, config, {name: shape[-1] for name, shape in tensors.matrices.items()})
    # A model that was trained in MXFP4 gains nothing from a larger type.
    for name in types:
        if bits_of(types[name]) >= bits_of("mxfp4") and tensors.keeps_codes(name, "mxfp4"):
            types[name] = "mxfp4"
    if odd := [name for name in types if types[name] == "f16"]:
        _LOG.warning(
            "%d matrices, such as %s, are F16: %s needs rows in 32s.", len(odd), odd[0], kind.upper()
        )
    if kind == "mxfp4" and not config.stacks:
        _LOG.warning("As in llama.cpp, mxfp4 is for experts. This model has none, so its matrices are Q8_0.")
    return types


def by_pattern(tensors: GgufTensors, rules: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Each rule is a regular expression to search for and a type. As in llama.cpp, the first match wins."""
    types: dict[str, str] = {}
    for pattern, kind in rules:
        if not (names := [name for name in tensors.matrices if re.search(pattern, name)]):
            example = next(name for name in tensors.matrices if name.startswith("blk."))
            raise OptionError(f"--tensor-type {pattern} matches no matrix. Their names are like {example}.")
        found = {name: fitting(kind, tensors.matrices[name][-1]) for name in names if name not in types}
        if odd := [name for name in found if found[name] != kind]:
            message = "The rows of %d matrices, such as %s, do not suit %s, so they are %s."
            _LOG.warning(message, len(odd), odd[0], kind.upper(), found[odd[0]].upper())
        types |= found
    return types


def by_size(
    tensors: GgufTensors, fixed: Mapping[str, str], target: int, overhead: int, sequences: Sequences
) -> dict[str, str]:
    """Spends `target` bytes, less `overhead`, where they lower the KL on `sequences` the most."""
    choices = {name: [fixed[name]] if name in fixed else _choices(tensors, name) for name in tensors.matrices}
    sizes = {name: {kind: tensors.size(name, kind) for kind in kinds} for name, kinds in choices.items()}
    least = overhead + sum(min(each.values()) for each in sizes.values())
    if least > target:
        raise OptionError(
            f"--target-size is too small. This model needs at least {-(-least // 10**3) / 1e3:g}MB."
        )
    effect = measure_effects(tensors.checkpoint, sequences)
    effects: dict[str, dict[str, float]] = {}
    with progress("Trying types", len(choices), " matrices") as bar:
        for name, kinds in choices.items():
            origin = tensors.origins.of(name)
            lossy = [kind for kind in kinds if kind in WRITTEN and not tensors.keeps_codes(name, kind)]
            effects[name] = dict.fromkeys(kinds, 0.0)
            for matrix in origin.matrices if origin and len(kinds) > 1 else ():
                for kind, value in effect(matrix, lossy).items():
                    effects[name][kind] += value
            if lossy and not any(effects[name].values()):
                # It could not be measured. Such matrices are small, so they come first in line for 8 bits.
                effects[name] |= {kind: (8.5 - bits_of(kind)) * 1e3 for kind in lossy}
            bar.update()
    return _spend(target - least, sizes, effects)


def _choices(tensors: GgufTensors, name: str) -> list[str]:
    inputs, own = tensors.matrices[name][-1], tensors.own_type(name)
    smaller = [kind for kind in _CANDIDATES[inputs % 256 > 0] if bits_of(kind) < bits_of(own)]
    return [*(smaller if inputs % 32 == 0 else ()), own]


def _spend(
    spare: int, sizes: Mapping[str, Mapping[str, int]], effects: Mapping[str, Mapping[str, float]]
) -> dict[str, str]:
    """Starts from the smallest types, and always takes the step that gains most for a byte and still fits."""
    types = {name: min(own, key=lambda kind: (own[kind], effects[name][kind])) for name, own in sizes.items()}
    steps: list[tuple[float, str, str, str]] = []

    def offer(name: str) -> None:
        now = types[name]
        for kind, size in sizes[name].items():
            if size > sizes[name][now] and (change := effects[name][kind] - effects[name][now]) < 0:
                heapq.heappush(steps, (change / (size - sizes[name][now]), name, now, kind))

    for name in types:
        offer(name)
    while steps:
        _, name, before, kind = heapq.heappop(steps)
        if types[name] == before and (cost := sizes[name][kind] - sizes[name][before]) <= spare:
            types[name], spare = kind, spare - cost
            offer(name)
    return types
