"""The sampling settings that a model's makers recommend, from generation_config.json or a GGUF file."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import msgspec
from msgspec import Meta

from ..errors import SourceError
from ..files.textfiles import read_json_object

_LOG = logging.getLogger(__name__)
#: llama.cpp has no keys for the last two, so those are Ollama's.
GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "presence_penalty": "general.sampling.penalty_present",
    "frequency_penalty": "general.sampling.penalty_freq",
}
#: Samplers that tank lacks, each with the value that turns it off.
_UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "general.sampling.xtc_probability": 0,
    "general.sampling.mirostat": 0,
}


@dataclass(frozen=True)
class SamplingDefaults:
    """The fields have the names and the ranges of a `Request`'s. One that the model does not set is None."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_k: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None

    def as_options(self) -> dict[str, Any]:
        """Returns the fields that are set, as keyword arguments for a request."""
        return {name: value for name, value in asdict(self).items() if value is not None}


def read_generation_config(path: Path) -> SamplingDefaults:
    return from_generation_config(read_json_object(path), str(path))


def from_generation_config(settings: Mapping[str, Any], where: str) -> SamplingDefaults:
    """`do_sample: false` means temperature 0. Without `do_sample` the other settings apply, as in vLLM."""
    values = _read_values(settings, {name: name for name in GGUF_KEYS}, where)
    if _convert(settings, "do_sample", bool | None, where) is False:
        values["temperature"] = 0.0
    return SamplingDefaults(**values)


def from_gguf_metadata(metadata: Mapping[str, Any], where: str) -> SamplingDefaults:
    # GGUF stores f32, in which 0.7 is 0.699999988.
    rounded = {key: float(f"{value:.7g}") for key, value in metadata.items() if isinstance(value, float)}
    return SamplingDefaults(**_read_values({**metadata, **rounded}, GGUF_KEYS, where))


def _read_values(settings: Mapping[str, Any], keys: Mapping[str, str], where: str) -> dict[str, Any]:
    if lacking := [key for key, off in _UNSUPPORTED.items() if settings.get(key) not in (None, off)]:
        _LOG.warning("%s asks for %s, which tank's sampler does not apply.", where, " and ".join(lacking))
    settings = dict(settings)
    # vLLM and llama.cpp turn top-k off with -1, and a top-p of 0 keeps only the likeliest token.
    if _convert(settings, keys["top_k"], int | None, where) == -1:
        settings[keys["top_k"]] = 0
    if _convert(settings, keys["top_p"], float | None, where) == 0:
        settings |= {keys["top_p"]: None, keys["top_k"]: 1}
    kinds = get_type_hints(SamplingDefaults, include_extras=True)
    return {name: _convert(settings, keys[name], kind, where) for name, kind in kinds.items()}


def _convert(settings: Mapping[str, Any], key: str, kind: Any, where: str) -> Any:
    try:
        return msgspec.convert(settings.get(key), kind, strict=False)
    except (msgspec.ValidationError, OverflowError, UnicodeEncodeError) as error:
        raise SourceError(f"{where}: {key} cannot be {settings[key]!r:.60}. {error}.") from None
