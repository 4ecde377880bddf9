"""Seeded weights have the sizes that layers and formats declare, also in a bundle that does not list them."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

from tank_export.building.describing import describe_parameters
from tank_export.building.plan import make_plan
from tank_runtime.bundle.manifest import Parameter, Seeding
from tank_runtime.bundle.migrations.seeding import _with_seeding
from tank_runtime.device.seeded import seeded_weights

PRESETS = ["llama-2-7b-fp6", "llama-3.1-8b-fp8", "llama-3.1-8b-q4_k_m", "llama-3.2-1b", "gemma-4-e2b"]


def parameters_of(preset):
    return describe_parameters(make_plan(preset, {}, compiled=False).checkpoint)


@pytest.mark.parametrize("preset", [*PRESETS, "glm-4.7-flash", "gpt-oss-20b", "qwen3.5-4b"])
def test_layers_declare_the_sizes_that_earlier_releases_chose_by_name(preset):
    declared = parameters_of(preset)
    named = _with_seeding({name: dataclasses.replace(each, seeding=None) for name, each in declared.items()})
    for name, each in declared.items():
        assert named[name].seeding == Seeding(each.seeding.kind, pytest.approx(each.seeding.size)), name


def test_the_gain_of_each_matrix_of_a_block():
    parameters = parameters_of("llama-3.2-1b")
    gains = {"attn_q": 2, "attn_k": 1, "attn_output": 0.25, "ffn_up": 1, "ffn_down": 0.25}
    for name, gain in gains.items():
        matrix = parameters[f"blk.3.{name}.weight"]
        assert matrix.seeding == Seeding("normal", pytest.approx(gain / matrix.shape[1] ** 0.5))


@pytest.mark.parametrize(
    ("dtype", "stored", "seeding", "mean", "deviation"),
    [
        ("f32", np.float32, Seeding("normal", 0.1), 0, 0.1),
        ("bf16", ml_dtypes.bfloat16, Seeding("uniform", -2), -2, 12**-0.5),
        ("f16", np.float16, Seeding("constant", 0.5), 0.5, 0),
        ("fp8_fn", ml_dtypes.float8_e4m3fn, Seeding("normal", 64), 0, 64),
        ("fp8_fnuz", ml_dtypes.float8_e4m3fnuz, Seeding("normal", 32), 0, 32),
        ("u8", np.uint8, Seeding("bits"), 127.5, 74),
        ("i32", np.int32, Seeding("indices", 2), 0.5, 0.5),
    ],
)
def test_each_kind_has_its_size(dtype, stored, seeding, mean, deviation):
    raw = seeded_weights({"w": Parameter((200, 200), dtype, seeding=seeding)}, 0)["w"]
    values = raw.view(stored).astype(np.float64)
    assert values.size == 40_000
    assert (values.mean(), values.std()) == pytest.approx((mean, deviation), abs=0.12 * deviation)
