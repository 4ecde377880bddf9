"""Values that f16 cannot hold: the defaults keep them, and `tank verify` sees a type that does not."""

import pytest
import torch

import tank_export
import tank_runtime
from support.family_toys import reference_logits, seeded_tokens
from support.toys import write_toy
from tank_runtime.errors import NumericError


def write_rescaled(folder, power):
    """The same function, with four of the values of layer 0 times 2**power."""
    model = write_toy(folder, dtype=torch.bfloat16)
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.data[:4] *= 2.0**power
    for head in range(3):
        attention.o_proj.weight.data[:, 16 * head : 16 * head + 4] *= 2.0**-power
    model.bfloat16().save_pretrained(folder)
    return model.float()


def test_the_defaults_keep_the_range_of_the_source(tmp_path, tank):
    model, tokens = write_rescaled(tmp_path / "toy", 17), seeded_tokens(40)
    bundle = tank_export.build(tmp_path / "toy", tmp_path / "bundle", target="cpu")
    expected = reference_logits(model, tokens)
    assert (torch.tensor(tank_runtime.load(bundle).logits(tokens)) - expected).norm() < 0.01 * expected.norm()
    (loss,) = tank("verify", bundle, "--json")["losses"]
    assert 0 < loss["error"] < 0.01


@pytest.mark.parametrize("options", [{"kv_dtype": "f16"}, {"dtype": "f16"}])
def test_values_beyond_f16_are_an_error(tmp_path, options):
    write_rescaled(tmp_path / "toy", 17)
    model = tank_runtime.load(
        tank_export.build(tmp_path / "toy", tmp_path / "bundle", target="cpu", **options)
    )
    with pytest.raises(NumericError, match="--dtype bf16"):
        model.logits(seeded_tokens(40))
    with pytest.raises(NumericError):
        model.generate([seeded_tokens(40)], 2)


@pytest.mark.parametrize(
    ("power", "options", "said"),
    [
        (17, {"kv_dtype": "f16"}, "blk.0.attention overflows"),
        (-30, {"kv_dtype": "f16"}, "rounding the KV cache to f16"),
        (24, {"kv_dtype": "fp8"}, "rounding the KV cache to fp8"),
    ],
)
def test_verify_sees_what_a_narrow_type_loses(tmp_path, tank, power, options, said):
    write_rescaled(tmp_path / "toy", power)
    bundle = tank_export.build(tmp_path / "toy", tmp_path / "bundle", target="cpu", **options)
    report = tank("verify", bundle, "--json", status=1)
    assert report["layer"] == "blk.0" and said in report["faults"][0]["message"]


def test_weights_that_dtype_would_flush_are_refused(tmp_path, tank):
    model = write_toy(tmp_path / "toy")
    block = model.model.layers[1]
    block.mlp.up_proj.weight.data *= 2.0**-22
    block.mlp.down_proj.weight.data *= 2.0**11
    block.post_attention_layernorm.weight.data *= 2.0**11
    block.mlp.gate_proj.weight.data *= 2.0**-11
    model.save_pretrained(tmp_path / "toy")
    build = ["build", tmp_path / "toy", "-o", tmp_path / "bundle", "--target", "cpu", "--dtype", "f16"]
    assert "blk.1.ffn_up.weight has values too small for f16" in tank(*build, status=2)
