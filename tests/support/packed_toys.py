"""Checkpoints with integer and 4-bit weights, and the weights that another library reads from them."""

import copy
import json
import shutil

import numpy as np
import torch
import torch.nn.functional as F
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor, PackedQuantizationCompressor
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file


def edit(folder, tensors=None, **settings):
    """Changes tensors and quantization settings. A None drops a tensor."""
    merged = load_file(folder / "model.safetensors") | (tensors or {})
    kept = {name: t.contiguous().clone() for name, t in merged.items() if t is not None}
    save_file(kept, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))


def _linears(model):
    return {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) and n != "lm_head"}


def _observe(module):
    """Scales from the extremes of each group, as llm-compressor's plainest observer chooses them."""
    arguments, weight = module.quantization_scheme.weights, module.weight.detach().float()
    groups = weight.view(*module.weight_scale.shape[:1], module.weight_scale.shape[-1], -1)
    outer = None
    if hasattr(module, "weight_global_scale"):
        outer = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), arguments, outer)
    module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
    module.weight_zero_point.data.copy_(zero.view_as(module.weight_zero_point))
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.data.fill_(1)


def compressed(toy, folder, preset, **weights):
    """Written by compressed-tensors. Returns the model with the weights that it decompresses."""
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = ct.QuantizationArgs(**scheme.weights.model_dump() | weights)
    model, exact = copy.deepcopy(toy.model), copy.deepcopy(toy.model)
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for module in _linears(model).values():
        _observe(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(toy.folder, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for name, module in _linears(exact).items():
        module.weight.data = model.get_submodule(name).weight.data.float()
    return exact


def modelopt(toy, folder):
    """NVFP4 under ModelOpt's names, where the outer scale is the reciprocal."""
    model, changes = compressed(toy, folder, "NVFP4"), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, _, part = name.rpartition(".")
        theirs = {
            "weight_packed": "weight",
            "weight_global_scale": "weight_scale_2",
            "input_global_scale": "input_scale",
        }
        if part in theirs:
            changes |= {name: None, f"{module}.{theirs[part]}": 1 / tensor[0] if "global" in part else tensor}
    edit(folder, changes)
    shutil.copy(toy.folder / "config.json", folder)
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": None, "group_size": 16}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return model


def _replace_linears(toy, folder, packed, **settings):
    shutil.copytree(toy.folder, folder, dirs_exist_ok=True)
    model, rng, changes = copy.deepcopy(toy.model), np.random.default_rng(0), {}
    for name, module in _linears(model).items():
        tensors, module.weight.data = packed(name, rng, *module.weight.shape)
        changes |= {f"{name}.weight": None} | {f"{name}.{key}": value for key, value in tensors.items()}
    edit(folder, changes, **settings)
    return model


def _scales(rng, groups, outputs, inputs, bits):
    return torch.from_numpy(rng.uniform(1, 3, (groups, outputs)) / 2**bits / inputs**0.5).half()


def awq(toy, folder, group=32):
    """Random words, read by compressed-tensors' converter and then its decompressor."""
    converter = AutoAWQConverter(group_size=group)
    (scheme,) = converter.update_config(None).config_groups.values()

    def packed(name, rng, outputs, inputs):
        def words(rows):
            return torch.from_numpy(rng.integers(-(2**31), 2**31, (rows, outputs // 8), np.int32))

        scales = _scales(rng, inputs // group, outputs, inputs, 4)
        tensors = {"qweight": words(inputs), "qzeros": words(inputs // group), "scales": scales}
        given = {f"m.{key}": value for key, value in (tensors | {"scales": scales.float()}).items()}
        converted = {key.removeprefix("m."): value for key, value in converter.process(given).items()}
        return tensors, PackedQuantizationCompressor.decompress(converted, scheme)["weight"]

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return _replace_linears(toy, folder, packed, **settings)


def _words(fields, bits):
    """Along the first axis, from the low bits up."""
    rows = F.pad(torch.from_numpy(fields), (0, 0, 0, -len(fields) % (32 // bits)))
    return (rows.unflatten(0, (-1, 32 // bits)) << torch.arange(0, 32, bits)[:, None]).sum(1).int()


def gptq(toy, folder, bits=4, group=32, sym=False, desc_act=False, convention="gptq", own_orders=False):
    """Random codes. With `desc_act`, linears that read one input share its order, unless `own_orders`."""

    def packed(name, rng, outputs, inputs):
        ids = np.arange(inputs) // (inputs if group == -1 else group)
        if desc_act:
            ids = (rng if own_orders else np.random.default_rng(inputs)).permutation(ids)
        groups, codes = ids.max() + 1, rng.integers(0, 2**bits, (inputs, outputs))
        zeros = 2 ** (bits - 1) + rng.integers(-3, 4, (groups, outputs)) * (not sym)
        scales = _scales(rng, groups, outputs, inputs, bits)
        tensors = {"qweight": _words(codes, bits), "scales": scales, "g_idx": torch.from_numpy(ids).int()}
        tensors["qzeros"] = _words(zeros.T - (convention == "gptq"), bits).T
        return tensors, (torch.from_numpy(codes - zeros[ids]) * scales.float()[ids]).T

    settings = {"bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    return _replace_linears(
        toy, folder, packed, quant_method="gptq", checkpoint_format=convention, **settings
    )


#: How to write each, and with what.
PACKINGS = {
    "AWQ": (awq, {}),
    "GPTQ": (gptq, {}),
    "GPTQ, symmetric, a short last group": (gptq, {"sym": True, "group": 64}),
    "GPTQ v2, 8 bits, one group": (gptq, {"bits": 8, "group": -1, "convention": "gptq_v2"}),
    "GPTQ, desc_act": (gptq, {"desc_act": True, "group": 64}),
    "GPTQ, 8 bits, an order for each": (gptq, {"bits": 8, "desc_act": True, "own_orders": True}),
    "W4A16": (compressed, {"preset": "W4A16", "group_size": 32}),
    "W4A16, asymmetric": (compressed, {"preset": "W4A16_ASYM", "group_size": 16}),
    "W8A16": (compressed, {"preset": "W8A16", "strategy": "channel", "group_size": None}),
    "W8A8": (compressed, {"preset": "W8A8"}),
    "MXFP4": (compressed, {"preset": "MXFP4A16"}),
    "NVFP4": (compressed, {"preset": "NVFP4"}),
    "ModelOpt NVFP4": (modelopt, {}),
}


def write_packed(toy, name, folder):
    write, options = PACKINGS[name]
    return write(toy, folder, **options).requires_grad_(False)
