"""Earlier manifests did not say how to seed a parameter. Their releases went by its name, as this does."""

from __future__ import annotations

from dataclasses import replace

from ..manifest import Manifest, Parameter, Seeding

_CODE_RMS = {"fp8_fn": 64.0, "fp8_fnuz": 32.0, "u8": 9.25}
_BRANCH_ENDS = ("attn_output", "ffn_down", "ffn_down_exps", "ffn_down_shexp", "ssm_out")


def add_seeding(manifest: Manifest) -> Manifest:
    if manifest.model:
        manifest = replace(manifest, parameters=_with_seeding(manifest.parameters))
    if head := manifest.head:
        manifest = replace(manifest, head=replace(head, parameters=_with_seeding(head.parameters)))
    return manifest


def _with_seeding(parameters: dict[str, Parameter]) -> dict[str, Parameter]:
    if "output_norm.weight" not in parameters or parameters["output_norm.weight"].seeding:
        return parameters
    branch = len({name.split(".")[1] for name in parameters if name.startswith("blk.")}) ** -0.5
    gains = dict.fromkeys(_BRANCH_ENDS, branch) | {"attn_q": 2.0}
    if any(name.startswith("output.") or ".ssm_" in name for name in parameters):
        gains["token_embd"] = parameters["output_norm.weight"].shape[0] ** 0.5
    is_gemma_4 = "blk.0.layer_output_scale.weight" in parameters

    def seeding(name: str, parameter: Parameter) -> Seeding:
        owner = name.rsplit(".", 1)[0]
        block, _, kind = owner.rpartition(".")
        gain = gains.get(kind, 1.0)
        if parameter.typical:
            return Seeding("scales", gain)
        if name.endswith(":order"):
            experts = parameters[f"{block}.ffn_gate_inp.weight"].shape[0] if "_exps" in name else 1
            return Seeding("indices", parameter.shape[0] // experts)
        if name.endswith(":qs"):
            return (
                Seeding("normal", _CODE_RMS[parameter.dtype]) if "fp8" in parameter.dtype else Seeding("bits")
            )
        if name.endswith(":d"):
            codes = parameters[f"{owner}.weight:qs"]
            inputs = codes.shape[1] * 4 // 3 if codes.dtype == "u8" else codes.shape[1]
            return Seeding("uniform", gain / inputs**0.5 / _CODE_RMS[codes.dtype])
        if name.endswith(":rscale"):
            return Seeding("constant", 1 / 16)
        if len(parameter.shape) == 2:
            return Seeding("normal", gain / parameter.shape[1] ** 0.5)
        if name.endswith(".bias") or kind == "ssm_conv1d":
            return Seeding("normal", 0.5 if kind == "ssm_conv1d" else 0.1)
        if is_gemma_4 and kind.startswith(("post_", "attn_q_norm")):
            return Seeding("uniform", branch if "post_" in kind else 2 * parameter.shape[0] ** -0.5)
        return Seeding("uniform", -0.03 if kind == "ssm_a" else 1.0)

    return {name: replace(each, seeding=seeding(name, each)) for name, each in parameters.items()}
