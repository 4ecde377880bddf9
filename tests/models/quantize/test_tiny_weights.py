"""Weights that f16, or an f16 scale, cannot hold are stored well or refused, and never ruined in silence."""

import shutil

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import tank_export
from sharktank_like import quantize
from sharktank_like.sources.opening import open_source
from tank_runtime.errors import OptionError

#: The output, the options, and a bound on the relative error.
FORMATS = {
    "q8_0": ("out.gguf", {"gguf_type": "q8_0"}, 0.021),
    "GGUF f16": ("out.gguf", {"gguf_type": "f16"}, 0.011),
    "GGUF bf16": ("out.gguf", {"gguf_type": "bf16"}, 0.003),
    "f16": ("out.irpa", {"dtype": "f16"}, 0.011),
    "int8": ("out.irpa", {"quant": "int8"}, 0.021),
    "int4": ("out.irpa", {"quant": "int4"}, 0.16),
    "fp6": ("out.irpa", {"quant": "fp6"}, 0.16),
    "fp8": ("out.irpa", {"quant": "fp8"}, 0.04),
}


def scaled(toy, folder, size, rows=slice(None)):
    file = shutil.copytree(toy.folder, folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights = tensors["model.layers.0.mlp.up_proj.weight"]
    weights[rows] *= size / weights.std()
    save_file(tensors, file)
    return weights


@pytest.mark.parametrize("size", [1e-5, 1e-7, 1e-9, 1e-14, 1e8])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_matrix_is_right_or_refused_by_name(toy, tmp_path, kind, size):
    (name, options, bound), weights = FORMATS[kind], scaled(toy, tmp_path / "toy", size)
    try:
        checkpoint = open_source(tank_export.convert(tmp_path / "toy", tmp_path / name, **options))
    except OptionError as error:
        assert "blk.0.ffn_up" in str(error) and f"too {'large' if size > 1 else 'small'}" in str(error)
        assert size != 1e-5 and kind not in ("fp8", "GGUF bf16") and not (tmp_path / name).exists()
    else:
        stored = quantize.dequantize(checkpoint, "f32").tensors["blk.0.ffn_up.weight"].load().double()
        assert (stored - weights).norm() < bound * weights.double().norm()


@pytest.mark.parametrize("kind", ["q8_0", "f16", "int8"])
@pytest.mark.parametrize(("size", "warned"), [(1e-8, True), (1e-21, False)])
def test_a_few_tiny_rows_are_named_unless_they_are_dead(toy, tmp_path, caplog, kind, size, warned):
    scaled(toy, tmp_path / "toy", size, slice(4))
    tank_export.convert(tmp_path / "toy", tmp_path / FORMATS[kind][0], **FORMATS[kind][1])
    assert ("blk.0.ffn_up.weight has 384 values too small" in caplog.text) == warned


def test_usual_weights_get_llama_cpps_own_bytes(toy, tmp_path):
    weights = scaled(toy, tmp_path / "toy", 1e-3)
    file = tank_export.convert(tmp_path / "toy", tmp_path / "out.gguf", gguf_type="q8_0")
    (stored,) = (tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == "blk.0.ffn_up.weight")
    np.testing.assert_array_equal(stored.data, gguf.quantize(weights.numpy(), stored.tensor_type))
