"""Checkpoints that ModelOpt, AutoRound and bitsandbytes wrote, against the weights that they read back."""

import copy
import ctypes
import functools
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file

import tank_export
import tank_runtime
from sharktank_like import quantize
from sharktank_like.families import FAMILIES
from sharktank_like.sources.opening import open_source
from support.family_toys import reference_logits
from support.makers import run_maker, write_original
from support.packed_toys import edit
from support.references import TOKENS, distance, ours
from tank_runtime.errors import SourceError

#: Each checkpoint's maker, and the storages that tank keeps it in.
CHECKPOINTS = {
    "NF4, nested": ("bitsandbytes", {"nf4"}),
    "NF4, in bf16 words": ("bitsandbytes", {"nf4"}),
    "FP4, a wide module": ("bitsandbytes", {"bnb_fp4"}),
    "symmetric, mixed": ("auto_round", {"int2", "int3", "int4", "int8"}),
    "asymmetric": ("auto_round", {"int4_zeros"}),
    "as AWQ": ("auto_round", {"int4_zeros"}),
    "MXFP4 and MXFP8": ("auto_round", {"mxfp4", "fp8_fn"}),
    "MIXED_PRECISION": ("modelopt", {"nvfp4", "fp8_fn"}),
    "W4A16_NVFP4": ("modelopt", {"nvfp4"}),
    "MXFP8": ("modelopt", {"fp8_fn"}),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a checkpoint's folder, its maker's weights, and the transformers model that has them."""
    folder = tmp_path_factory.mktemp("makers")
    original = write_original(folder / "original")
    run = functools.cache(lambda maker: run_maker(maker, folder / "original", folder))

    def get(name):
        run(CHECKPOINTS[name][0])
        model, saved = copy.deepcopy(original), load_file(folder / name / "model.safetensors")
        weights = torch.load(folder / name / "weights.pt")
        model.load_state_dict({key: (saved | weights)[key] for key in model.state_dict()})
        return folder / name, weights, model

    get.original = folder / "original"
    return get


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_weights_stay_packed_and_mean_the_same(made, name, tmp_path):
    folder, weights, model = made(name)
    checkpoint = open_source(tank_export.convert(folder, tmp_path / "kept.irpa"))
    assert {form.storage for form in checkpoint.formats.values()} == CHECKPOINTS[name][1]
    assert len(checkpoint.formats) == len(weights)
    assert checkpoint.nbytes < 1.1 * (folder / "model.safetensors").stat().st_size
    # AutoRound multiplies codes and scales in f16.
    rounding = 2**-10 if CHECKPOINTS[name][0] == "auto_round" else 1e-6
    wide = quantize.dequantize(checkpoint, "f32")
    for matrix in checkpoint.formats:
        theirs = weights[FAMILIES["llama"].source_name(matrix + ".weight")]
        torch.testing.assert_close(wide.tensors[matrix + ".weight"].load(), theirs, atol=0, rtol=rounding)
    wide_file = tank_export.convert(folder, tmp_path / "wide.irpa", quant="none", dtype="f32")
    assert distance(ours(wide_file), reference_logits(model, TOKENS)) < max(1e-4, 10 * rounding)


@pytest.mark.parametrize(("name", "bound"), [("NF4, nested", 1e-4), ("MIXED_PRECISION", 0.15)])
def test_a_bundle(made, name, bound, tmp_path):
    """The mixed one rounds the inputs of its attention to fp8."""
    folder, _, model = made(name)
    bundle = tank_export.build(folder, tmp_path / "out", target="cpu", dtype="f32", max_seq_len=64)
    assert distance(tank_runtime.load(bundle).logits(TOKENS), reference_logits(model, TOKENS)) < bound


@pytest.mark.parametrize("kind", ["IQ2_XXS", "IQ3_XXS"])
def test_a_file_from_llama_cpps_quantizer(made, kind, tmp_path):
    """Only the rows of `ffn_down` are long enough for these types."""
    api = pytest.importorskip("llama_cpp")
    wide = tank_export.convert(made.original, tmp_path / "wide.gguf", gguf_type="f16")
    importance, shapes = (ctypes.c_float * 576)(*[1.0] * 576), open_source(wide).config.matrices()
    entries = [
        api.llama_model_imatrix_data(f"{n}.weight".encode(), importance, s[1]) for n, s in shapes.items()
    ]
    settings, file = api.llama_model_quantize_default_params(), tmp_path / "low.gguf"
    settings.imatrix = (api.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    settings.ftype, settings.nthread = gguf.LlamaFileType[f"MOSTLY_{kind}"], 1
    assert not api.llama_model_quantize(bytes(wide), bytes(file), ctypes.byref(settings))
    checkpoint, name = open_source(file), "blk.1.ffn_down"
    theirs = next(tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == f"{name}.weight")
    assert checkpoint.formats[name].storage == kind.lower() and checkpoint.nbytes < 1.3 * file.stat().st_size
    values = quantize.dequantize(checkpoint, "f32").tensors[f"{name}.weight"].load()
    assert values.equal(torch.from_numpy(gguf.dequantize(theirs.data, theirs.tensor_type)))


def state(text):
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("part", "value", "named"),
    [
        ("nested_absmax", None, "nested_absmax is missing"),
        ("absmax", torch.ones(3), "absmax is f32"),
        ("quant_map", torch.linspace(-1, 1, 16), "levels of nf4"),
        ("quant_state.bitsandbytes__nf4", state("{"), "not valid JSON"),
        ("quant_state.bitsandbytes__nf4", state('{"shape": [576], "blocksize": 64}'), "shape is not valid"),
        ("quant_state.bitsandbytes__nf4", state('{"shape": [576, 576], "blocksize": 0}'), "blocksize is 0"),
        ("quant_state.bitsandbytes__nf4", state('{"shape": [-576, -576], "blocksize": 64}'), "calls for"),
    ],
)
def test_a_damaged_nf4_module_is_named(made, tmp_path, part, value, named):
    shutil.copytree(made("NF4, nested")[0], tmp_path, dirs_exist_ok=True)
    edit(tmp_path, {f"model.layers.0.self_attn.q_proj.weight.{part}": value})
    with pytest.raises(SourceError, match=f"q_proj.*{named}"):
        open_source(tmp_path)
