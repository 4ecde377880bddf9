"""Checkpoints that the makers' own quantizers write from a slice of SmolLM2.

Each maker runs in a process of its own, since they patch transformers. Beside each checkpoint it leaves
`weights.pt`, with the matrices as the maker's own code dequantizes them.
"""

import copy
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

MODEL, VOCAB = "HuggingFaceTB/SmolLM2-135M-Instruct", 512
DOWN, UP, KEYS = (
    "model.layers.1.mlp.down_proj",
    "model.layers.0.mlp.up_proj",
    "model.layers.1.self_attn.k_proj",
)
GATE = "model.layers.1.mlp.gate_proj"


def write_original(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = copy.deepcopy(model.config)
    config.num_hidden_layers, config.vocab_size, config.tie_word_embeddings = 2, VOCAB, False
    config.intermediate_size = 256
    cut = transformers.LlamaForCausalLM(config)
    whole = model.state_dict()
    cut.load_state_dict(
        {name: whole[name][tuple(map(slice, tensor.shape))] for name, tensor in cut.state_dict().items()}
    )
    cut.save_pretrained(folder)
    return cut.eval()


def run_maker(maker, original, out):
    done = subprocess.run(
        [sys.executable, "-P", __file__, maker, original, out], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


def _load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def bitsandbytes(original, out):
    from bitsandbytes.functional import dequantize_4bit

    for name, settings in {
        "NF4, nested": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        "NF4, in bf16 words": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": "bfloat16"},
        "FP4, a wide module": {"bnb_4bit_quant_type": "fp4", "llm_int8_skip_modules": [DOWN]},
    }.items():
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
        model = _load(original, quantization_config=config, device_map="cpu")
        model.save_pretrained(out / name)
        packed = {key: w for key, w in model.named_parameters() if getattr(w, "quant_state", None)}
        torch.save(
            {key: dequantize_4bit(w.data, w.quant_state) for key, w in packed.items()},
            out / name / "weights.pt",
        )


def auto_round(original, out):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    def read_back(folder, layout):
        if "awq" in layout:  # It has no kernel for this layout on a CPU.
            saved = load_file(folder / "model.safetensors")
            for key in (key.removesuffix(".qweight") for key in saved if key.endswith(".qweight")):
                parts = (saved[f"{key}.{part}"] for part in ("qweight", "qzeros", "scales"))
                yield key, dequantize_gemm(*parts, 4, 64).T
            return
        for key, module in _load(folder).named_modules():
            if hasattr(module, "qweight"):
                yield key, module(torch.eye(module.infeatures)).T
            elif hasattr(module, "dequant_weight_online"):
                yield key, module.dequant_weight_online()

    mixed = {DOWN: {"bits": 16}, UP: {"bits": 8, "group_size": 32}, KEYS: {"bits": 3}, GATE: {"bits": 2}}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    for name, (layout, settings) in {
        "symmetric, mixed": ("auto_round", {"group_size": 64, "layer_config": mixed}),
        "asymmetric": ("auto_round:gptqmodel", {"group_size": 64, "sym": False}),
        "as AWQ": ("auto_round:auto_awq", {"group_size": 64, "sym": False}),
        "MXFP4 and MXFP8": ("auto_round", {"scheme": "MXFP4", "layer_config": {UP: "MXFP8"}}),
    }.items():
        rounder = AutoRound(_load(original), tokenizer, iters=0, disable_opt_rtn=True, amp=False, **settings)
        _, folder = rounder.quantize_and_save(str(out / "scratch"), format=layout)
        Path(folder[0] if isinstance(folder, list) else folder).rename(out / name)
        weights = {f"{key}.weight": weight.float() for key, weight in read_back(out / name, layout)}
        torch.save(weights, out / name / "weights.pt")


def modelopt(original, out):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor

    def dequantized(saved, key):
        codes, scale = saved[key], saved[key + "_scale"]
        if codes.dtype == torch.uint8:
            matrix = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
            return matrix.dequantize(scale=scale, double_scale=saved[key + "_scale_2"], block_sizes={-1: 16})
        if scale.dtype == torch.uint8:
            return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
        return codes.float() * scale

    def mix(base, *others):
        config = copy.deepcopy(base)
        for pattern, other in others:
            own = [
                e
                for e in other["quant_cfg"]
                if e.get("quantizer_name") in ("*weight_quantizer", "*input_quantizer")
            ]
            config["quant_cfg"] += [
                e | {"quantizer_name": pattern + e["quantizer_name"]} for e in copy.deepcopy(own)
            ]
        return config

    tokens = torch.arange(64)[None]
    mixed = mix(mtq.NVFP4_DEFAULT_CFG, ("*self_attn", mtq.FP8_DEFAULT_CFG), ("*1.mlp", mtq.MXFP8_DEFAULT_CFG))
    for name, config in {
        "MIXED_PRECISION": mixed,
        "W4A16_NVFP4": mtq.W4A16_NVFP4_CFG,
        "MXFP8": mtq.MXFP8_DEFAULT_CFG,
    }.items():
        model = mtq.quantize(_load(original), config, lambda model: model(tokens))
        export_hf_checkpoint(model, export_dir=out / name)
        saved = load_file(out / name / "model.safetensors")
        torch.save(
            {key: dequantized(saved, key) for key in saved if key + "_scale" in saved},
            out / name / "weights.pt",
        )


if __name__ == "__main__":
    with torch.no_grad():
        globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
