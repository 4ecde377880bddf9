"""Toy fp8 checkpoints, laid out as each quantizer publishes them, and what they mean in transformers."""

import copy
import json
import shutil
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file
from transformers import DynamicCache

FP8 = torch.float8_e4m3fn
KV_SCALES = (0.05, 0.02)


@dataclass
class Layout:
    config: dict
    #: "tensor", "row", or the rows and columns of a block.
    scaling: str | tuple
    activations: str
    weight_scale: str = "weight_scale"
    input_scale: str = "input_scale"
    kv_scales: tuple = ()
    #: The shape in which a scale is saved, from its [down, across].
    saved: object = lambda down, across: (down, across) if down * across > 1 else ()
    scale_dtype: torch.dtype = torch.float32
    wide: tuple = ("lm_head",)
    files: dict = field(default_factory=dict)


def compressed(weights, inputs, **more):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "group_size": None}
    group = {"targets": ["Linear"], "weights": fp8 | weights, "input_activations": inputs and fp8 | inputs}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": group}, "sparsity_config": {}} | more


def quark(weight, inputs, **more):
    fp8 = {"dtype": "fp8_e4m3", "is_dynamic": False, "qscheme": "per_tensor", "symmetric": None}
    layer = {"weight": fp8 | weight, "input_tensors": fp8 | inputs, "output_tensors": None, "bias": None}
    cached = {name: layer | {"output_tensors": fp8} for name in ("*k_proj", "*v_proj")}
    config = {"quant_method": "quark", "export": {"weight_format": "real_quantized"}, "algo_config": None}
    return config | {"global_quant_config": layer, "layer_quant_config": cached} | more


def modelopt(algorithm, cache=None):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": cache, "exclude_modules": ["lm_head"]}
    return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": settings}}


_TENSOR, _CACHE = {"strategy": "tensor"}, {"num_bits": 8, "type": "float", "strategy": "tensor"}
LAYOUTS = {
    "compressed-tensors static": Layout(
        compressed(_TENSOR, _TENSOR, kv_cache_scheme=_CACHE),
        "tensor",
        "static",
        kv_scales=("k_scale", "v_scale"),
        saved=lambda *_: (1,),
        scale_dtype=torch.bfloat16,
    ),
    "compressed-tensors dynamic": Layout(
        compressed({"strategy": "channel"}, {"strategy": "token", "dynamic": True}), "row", "dynamic"
    ),
    "compressed-tensors weights and head": Layout(
        compressed({"strategy": "channel"}, None), "row", "wide", wide=()
    ),
    "compressed-tensors blocks": Layout(
        compressed(
            {"strategy": "block", "block_structure": [32, 64]}, {"strategy": "group", "dynamic": True}
        ),
        (32, 64),
        "dynamic",
    ),
    "fp8 static": Layout(
        {"quant_method": "fp8", "activation_scheme": "static"}, "tensor", "static", kv_scales=("kv_scale",)
    ),
    "fp8 from transformers": Layout(
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        "tensor",
        "static",
        "weight_scale_inv",
        "activation_scale",
    ),
    "fp8 blocks": Layout(
        {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        },
        (128, 128),
        "dynamic",
        "weight_scale_inv",
        saved=lambda *grid: grid,
    ),
    "quark": Layout(
        quark({}, {}), "tensor", "static", kv_scales=("k_proj.output_scale", "v_proj.output_scale")
    ),
    "quark per channel": Layout(
        quark({"qscheme": "per_channel", "ch_axis": 0}, {"is_dynamic": True}, layer_quant_config={}),
        "row",
        "dynamic",
        saved=lambda down, _: (down,),
    ),
    "modelopt": Layout(
        {}, "tensor", "static", kv_scales=("k_proj.k_scale", "v_proj.v_scale"), files=modelopt("FP8", "FP8")
    ),
    "modelopt 0.31": Layout(
        {"quant_algo": "FP8", "ignore": ["lm_head"], "producer": {"name": "modelopt", "version": "0.31.0"}},
        "tensor",
        "static",
    ),
    "modelopt blocks": Layout(
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        (128, 128),
        "wide",
        saved=lambda down, across: (down, 1, across, 1),
    ),
    "fbgemm": Layout(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        "row",
        "dynamic",
        wide=("lm_head", "layers.0.mlp", "layers.1.self_attn.k_proj"),
    ),
}


def rounded(x, scale):
    return (x / scale).clamp(-448, 448).to(FP8).float() * scale


def publish(toy, layout, folder, round_inputs=True):
    """Saves `toy` in `layout`. Returns a transformers model with the dequantized weights."""
    shutil.copytree(toy.folder, folder, dirs_exist_ok=True)
    model = copy.deepcopy(toy.model).requires_grad_(False)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for index, (name, linear) in enumerate(model.named_modules()):
        if name.endswith("self_attn"):
            for suffix, value in zip(layout.kv_scales, KV_SCALES, strict=False):
                tensors[f"{name}.{suffix}"] = torch.tensor(value).reshape(layout.saved(1, 1))
        if not isinstance(linear, torch.nn.Linear) or any(part in name for part in layout.wide):
            continue
        weight = linear.weight
        height, width = {"tensor": weight.shape, "row": (1, weight.shape[1])}.get(
            layout.scaling, layout.scaling
        )
        amax = torch.tensor([[t.abs().max() for t in rows.split(width, 1)] for rows in weight.split(height)])
        # Neighbouring scales differ widely, so that a misplaced one shows.
        scale = (amax / 448 * (1 + torch.arange(amax.numel()).view_as(amax) % 3)).to(layout.scale_dtype)
        spread = scale.float().repeat_interleave(height, 0).repeat_interleave(width, 1)
        spread = spread[: weight.shape[0], : weight.shape[1]]
        tensors[f"{name}.weight"] = (weight / spread).clamp(-448, 448).to(FP8)
        tensors[f"{name}.{layout.weight_scale}"] = scale.reshape(layout.saved(*scale.shape))
        linear.weight.data = tensors[f"{name}.weight"].float() * spread
        if layout.activations == "static":
            # q, k and v get three different ones.
            fixed = torch.tensor(0.02 + 0.001 * index).to(layout.scale_dtype)
            tensors[f"{name}.{layout.input_scale}"] = fixed.reshape(layout.saved(1, 1))
            if round_inputs:
                linear.register_forward_pre_hook(lambda _, x, fixed=fixed: rounded(x[0], fixed.float()))
        elif layout.activations == "dynamic" and round_inputs:
            linear.register_forward_pre_hook(lambda _, x: rounded(x[0], x[0].abs().amax(-1, True) / 448))
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    files = {"config.json": config | {"quantization_config": layout.config or None}} | layout.files
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return model


class Fp8Cache(DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, *rest, **more):
        return super().update(rounded(keys, self.scales[0]), rounded(values, self.scales[-1]), *rest, **more)
