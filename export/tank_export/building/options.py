"""The build options: their flags, their values and their checks. `plan` fills in the defaults."""

from __future__ import annotations

import argparse
import contextlib
import math
import operator
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tank_runtime.cli.common import flag
from tank_runtime.errors import OptionError

from ..targets import find_target

PAGE_SIZE = 32
#: A sequence's first token has by far the largest activations, so many short ones beat one long one.
CALIBRATION_SAMPLES, CALIBRATION_LENGTH = 64, 256
_FLOATS = ("f16", "bf16", "f32")
_MIXES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_k_s", "q4_0", "iq4_nl", "iq4_xs", "mxfp4", "q3_k_m", "q2_k")
_TENSOR_TYPES = (
    *(
        "q8_0",
        "q6_k",
        "q5_k",
        "q5_1",
        "q5_0",
        "q4_k",
        "q4_1",
        "q4_0",
        "iq4_nl",
        "iq4_xs",
        "mxfp4",
        "q3_k",
        "q2_k",
    ),
    *_FLOATS,
)


@dataclass(frozen=True)
class Option:
    help: str
    metavar: str
    #: It returns the value in its canonical form, or raises a ValueError that says what is allowed.
    parse: Callable[[Any], Any]
    #: The flag may be given several times, and `parse` then gets a list.
    repeatable: bool = False

    @property
    def is_switch(self) -> bool:
        return not self.metavar


def _choice(help: str, *choices: str) -> Option:
    def parse(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return value

    return Option(help, "{" + ",".join(choices) + "}", parse)


def _count(largest: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            number = 0
        if isinstance(value, bool) or not 1 <= number <= largest:
            raise ValueError(f"a whole number from 1 to {largest}")
        return number

    return parse


def _group_size(value: Any) -> int:
    with contextlib.suppress(ValueError):
        if (size := _count(2**20)(value)) == 16 or size % 32 == 0:
            return size
    raise ValueError(f"16 or a multiple of 32, up to {2**20}")


def _batch_sizes(value: Any) -> tuple[int, ...]:
    items = (
        value.split(",") if isinstance(value, str) else value if isinstance(value, Collection) else [value]
    )
    try:
        return tuple(sorted({_count(1024)(item) for item in list(items) or [0]}))
    except ValueError:
        raise ValueError("whole numbers from 1 to 1024, as in 1,4") from None


def _target(value: Any) -> str:
    if value != "auto":
        find_target(str(value))
    return value


def _file(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not Path(value).is_file():
        raise ValueError("a text file that exists")
    return os.fspath(value)


def _names(allowed: str) -> Callable[[Any], tuple[str, ...]]:
    def parse(value: Any) -> tuple[str, ...]:
        items = [value] if isinstance(value, str) or not isinstance(value, Collection) else list(value)
        parts = [
            part.strip() for item in items for part in (item.split(",") if isinstance(item, str) else [""])
        ]
        if not parts or not all(parts):
            raise ValueError(allowed)
        return tuple(sorted(set(parts)))

    return parse


def _gguf_type(value: Any) -> str:
    """llama.cpp's users know these names in capitals."""
    return _choice("", *_FLOATS, *_MIXES).parse(str(value).lower())


def _tensor_types(value: Any) -> tuple[tuple[str, str], ...]:
    items = (
        value.items() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
    )
    rules = []
    for item in items:
        pattern, _, kind = ("=".join(map(str, item)) if isinstance(item, tuple) else str(item)).rpartition(
            "="
        )
        if not pattern or kind.lower() not in _TENSOR_TYPES:
            raise ValueError(f"PATTERN=TYPE, as in attn_v=q6_k, with one of {', '.join(_TENSOR_TYPES)}")
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"a regular expression before its = ({error})") from None
        rules.append((pattern, kind.lower()))
    return tuple(rules)


def _size(value: Any) -> int:
    """A bare number counts bytes. A small one is refused, as it more likely lacks its unit."""
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(value).strip().lower()):
        number, prefix, binary = match.groups("")
        if (size := float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")) >= 1000:
            return round(size)
    raise ValueError("a size such as 4.5GB, 4GiB or 800MB")


def _rope_theta(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = 0.0
    if not 1 < number < math.inf:
        raise ValueError("a number above 1")
    return number


def _adapter(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.path.exists(value):
        raise ValueError("an adapter's folder that exists")
    return os.fspath(value)


def _mmproj(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not Path(value).is_file():
        raise ValueError("a GGUF file that exists")
    return os.fspath(value)


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("True or False")
    return value


def _revision(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.+@-]*(/\w[\w.+@-]*)*", value):
        raise ValueError("the name of a branch, a tag or a commit")
    return value


_QUANT = (
    "keep",
    "none",
    "fp8",
    "fp8-static",
    "fp8-pow2",
    "fp8-block",
    "fp8-weight",
    "fp6",
    "int8",
    "int4",
    "nvfp4",
)
OPTIONS = {
    "target": Option(
        "auto (default: this machine), cpu, avx2, arm64, sm_90, gfx942, ...; or a list: sm_90,cpu",
        "NAME",
        _target,
    ),
    "revision": Option("the branch, tag or commit of a Hugging Face id (default: main)", "NAME", _revision),
    "model_impl": _choice(
        "whose code defines the model (default: auto, which is tank's if it has the family)",
        *("auto", "tank", "transformers"),
    ),
    "trust_remote_code": Option("run the Python code that comes with the checkpoint", "", _switch),
    "text_only": Option("leave out the part of the model that reads pictures", "", _switch),
    "mmproj": Option("the file with a GGUF model's tower (default: its namesake beside it)", "FILE", _mmproj),
    "quant": _choice("how the blocks' linears are stored (default: keep)", *_QUANT),
    "head_quant": _choice(
        "how the embedding and the output head are stored (default: keep)", "keep", "fp8", "int8", "int4"
    ),
    "group_size": Option("the inputs that share a scale in int4 and int8 (default: 32)", "N", _group_size),
    "fp8_format": _choice("the kind of fp8 (default: the one that the target reads)", "fn", "fnuz"),
    "dtype": _choice("the type of activations and unquantized weights", "f32", "bf16", "f16"),
    "kv_dtype": _choice("the type of the KV cache", "f32", "bf16", "f16", "fp8"),
    "calibration": Option(
        "a text for error-compensating rounding, and for static and KV scales", "FILE", _file
    ),
    "calibration_samples": Option(
        f"the most sequences to take from that text (default: {CALIBRATION_SAMPLES})", "N", _count(4096)
    ),
    "calibration_length": Option(
        f"the tokens in each of them (default: {CALIBRATION_LENGTH})", "N", _count(8192)
    ),
    "keep_unquantized": Option(
        "layers to leave unquantized, as in blk.0,ffn_down",
        "PATTERN",
        _names("patterns of layer names, as in blk.0,ffn_down"),
        True,
    ),
    "rope_theta": Option(
        "the RoPE base, for a source that lacks it (default: the source's)", "N", _rope_theta
    ),
    "merge_lora": Option("a LoRA adapter to add to the weights before they are quantized", "PATH", _adapter),
    "gguf_type": Option(
        "the type, or llama.cpp's mix of types, of a .gguf file's matrices (default: the source's)",
        "{" + ",".join([*_FLOATS, *_MIXES]) + "}",
        _gguf_type,
    ),
    "tensor_type": Option(
        "the type of a .gguf file's matrices that match a regular expression",
        "PATTERN=TYPE",
        _tensor_types,
        True,
    ),
    "target_size": Option("choose a .gguf file's types for the best model of this size", "SIZE", _size),
    "page_size": Option(
        f"tokens in a page of the KV cache (default: {PAGE_SIZE}; more with recurrent layers)",
        "N",
        _count(4096),
    ),
    "max_seq_len": Option("the most tokens in a sequence (default: the model's)", "N", _count(2**30)),
    "batch_sizes": Option("the N of prefill_bsN and decode_bsN, as in 1,4 (default: 1)", "N,N", _batch_sizes),
    "entry_points": Option(
        "write only these functions, for another host, as in prefill,decode (default: all)",
        "NAME,NAME",
        _names("names of entry points, as in prefill,decode"),
    ),
}
CALIBRATION_OPTIONS = ("calibration", "calibration_samples", "calibration_length")
GGUF_OPTIONS = ("gguf_type", "tensor_type", "target_size")
#: `convert` takes these options. The target picks the fp8 format, and an fp8 cache needs KV scales.
WEIGHT_OPTIONS = (
    "target",
    "revision",
    "model_impl",
    "trust_remote_code",
    "text_only",
    "mmproj",
    "quant",
    "head_quant",
    "group_size",
    "fp8_format",
    "dtype",
    "kv_dtype",
    *CALIBRATION_OPTIONS,
    "keep_unquantized",
    "rope_theta",
    *GGUF_OPTIONS,
    "merge_lora",
)


def parse_options(given: Mapping[str, Any], names: Collection[str] = OPTIONS) -> dict[str, Any]:
    """Checks the options that have a value, and returns them in their canonical form."""
    parsed = {}
    for name, value in given.items():
        if name not in names:
            raise OptionError(f"Unknown option {name!r}. The options are {', '.join(names)}.")
        if value is not None:
            try:
                parsed[name] = OPTIONS[name].parse(value)
            except OptionError:
                raise
            except ValueError as error:
                raise OptionError(f"{flag(name)} must be {error}, not {value!r}.") from None
    if "calibration" not in parsed and (unused := parsed.keys() & CALIBRATION_OPTIONS):
        raise OptionError(f"{flag(min(unused))} has no effect without --calibration FILE.")
    return parsed


def input_files(options: Mapping[str, Any]) -> list[Path]:
    """Lists the files that these options make a build read, besides its source."""
    files = [Path(options[name]) for name in ("calibration", "mmproj") if name in options]
    if "merge_lora" in options:
        from tank_runtime.lora import adapter_files

        files += adapter_files(options["merge_lora"])
    return files


def add_options(parser: argparse.ArgumentParser, names: Collection[str] = OPTIONS) -> None:
    group = parser.add_argument_group("build options")
    for name in names:
        option = OPTIONS[name]
        action = "append" if option.repeatable else "store"
        # Only `convert` can use these. The other commands take them in order to say so.
        shown = argparse.SUPPRESS if name in GGUF_OPTIONS and names is not WEIGHT_OPTIONS else option.help
        if option.is_switch:
            group.add_argument(flag(name), action="store_true", default=None, help=shown)
        else:
            group.add_argument(flag(name), action=action, metavar=option.metavar, help=shown)


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the build options that a command line gives."""
    return parse_options({name: getattr(args, name, None) for name in OPTIONS})
