"""Intel's AutoRound. It borrows the layouts of other tools, and `packing_format` says which."""

from __future__ import annotations

from ...fields import Fields
from ...formats import integers
from .awq import Awq
from .fp4 import BY_GROUP
from .gptq import Gptq
from .scheme import MXFP8, Scheme, choice, combine, read_group, refuse

#: Integers are packed as by AWQ, or else as by GPTQ with this convention for zero points.
_INTEGERS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}
_FLOATS = ("auto_round:llm_compressor", "auto_round:fp8_static", "auto_round:fp8")


def read(table: Fields) -> Scheme:
    refuse(table, "rotation_config", "spinquant_config", "hadamard_config", "transform_config")
    # Early releases called it `backend`.
    layout = choice(
        table, "packing_format" if "packing_format" in table else "backend", [*_INTEGERS, *_FLOATS], "auto"
    )
    # Each entry gives some modules other settings. The tensors' shapes tell which.
    others = table.table("extra_config")
    variants = [table, *(others.table(name).with_defaults(table.values) for name in others.values)]
    return combine([_scheme(each, layout) for each in variants if each.get("bits", int) < 16])


def _scheme(table: Fields, layout: str) -> Scheme:
    kind = table.get("data_type", str, "int")
    if kind.startswith("int") and layout in _INTEGERS:
        group = read_group(table, "group_size")
        if _INTEGERS[layout] == "awq":
            choice(table, "bits", [4])
            return Scheme.packed(Awq(group))
        bits, symmetric = choice(table, "bits", integers.BITS), table.get("sym", bool, True)
        return Scheme.packed(Gptq(bits, group, _INTEGERS[layout], symmetric, shuffles=False))
    if kind in ("mx_fp", "mx_fp_rceil", "mx_fp4", "mx_fp8"):
        choice(table, "group_size", [32])
        return MXFP8 if choice(table, "bits", [4, 8]) == 8 else Scheme.packed(BY_GROUP[32])
    if kind in ("nv_fp", "nv_fp4"):
        return Scheme.packed(BY_GROUP[choice(table, "group_size", [16])])
    if kind in ("fp", "fp8") and table.get("bits", int) == 8:
        rounds = table.get("act_bits", int, 16) < 16
        activations = "dynamic" if table.get("act_dynamic", bool, True) else "static"
        scaling = "row" if choice(table, "group_size", [-1, 0]) else "tensor"
        return Scheme.of(scaling, activations if rounds else "wide")
    raise table.error("data_type", f"is {kind!r}, which is not supported with the packing {layout!r}")
