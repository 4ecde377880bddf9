"""Published fp8 checkpoints, against transformers with their weights dequantized."""

import inspect
import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tank_export
import tank_runtime
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from support.published import FP8, KV_SCALES, LAYOUTS, Fp8Cache, compressed, modelopt, publish, quark
from support.toys import SHAPE
from tank_export.building.plan import make_plan
from tank_runtime.errors import SourceError

TOKENS = torch.randint(3, 320, (24,), generator=torch.Generator().manual_seed(2)).tolist()
ATTENTION = "model.layers.1.self_attn"
Q = f"{ATTENTION}.q_proj"
#: The bound in docs/formats.md.
ROUNDING_BOUND = 0.15


def ours(source, **options):
    plan = make_plan(source, {"target": "cpu"} | options, compiled=False)
    return eager.logits(Transformer(plan.checkpoint, plan.numerics), TOKENS)


def theirs(model, cache=None):
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return model(torch.tensor([TOKENS]), **{keyword: cache}).logits[0]


def assert_same_rounding(logits, expected):
    """A value that lies between two codes may go either way, and changes the positions from there on."""
    errors = (logits - expected).abs().amax(1)
    assert errors[:4].max() < 1e-4
    assert ((logits - expected).norm(dim=1) / expected.norm(dim=1)).mean() < 0.02


@pytest.mark.parametrize("name", LAYOUTS)
def test_logits_are_those_of_transformers(toy, tmp_path, name):
    layout = LAYOUTS[name]
    model, logits = publish(toy, layout, tmp_path), ours(tmp_path)
    assert_same_rounding(logits, theirs(model))
    if layout.kv_scales:
        cache = Fp8Cache(KV_SCALES[: len(layout.kv_scales)])
        assert_same_rounding(ours(tmp_path, kv_dtype="fp8"), theirs(model, cache))

    dequantized = theirs(publish(toy, layout, tmp_path, round_inputs=False))
    torch.testing.assert_close(ours(tmp_path, quant="none"), dequantized, atol=1e-4, rtol=0)
    assert ((logits - dequantized).norm(dim=1) / dequantized.norm(dim=1)).mean() < ROUNDING_BOUND


@pytest.mark.parametrize("name", LAYOUTS)
def test_codes_and_scales_are_kept_and_fnuz_loses_nothing(toy, tmp_path, name):
    publish(toy, LAYOUTS[name], tmp_path / "in")
    saved, up = load_file(tmp_path / "in/model.safetensors"), "model.layers.1.mlp.up_proj"
    kept = load_file(tank_export.convert(tmp_path / "in", tmp_path / "kept.safetensors"))
    assert torch.equal(
        kept["blk.1.ffn_up.weight:qs"].view(torch.uint8), saved[f"{up}.weight"].view(torch.uint8)
    )
    scale = saved[f"{up}.{LAYOUTS[name].weight_scale}"]
    assert torch.equal(kept["blk.1.ffn_up.weight:d"].flatten(), scale.float().flatten())
    assert torch.equal(ours(tmp_path / "kept.safetensors"), ours(tmp_path / "in"))

    fnuz = tank_export.convert(tmp_path / "in", tmp_path / "fnuz.safetensors", target="gfx942")
    assert load_file(fnuz)["blk.1.ffn_up.weight:qs"].dtype == torch.float8_e4m3fnuz
    assert torch.equal(ours(fnuz, quant="none"), ours(tmp_path / "in", quant="none"))


def test_a_compiled_bundle_keeps_three_scales_for_q_k_and_v_and_two_for_the_cache(toy, tmp_path):
    model = publish(toy, LAYOUTS["quark"], tmp_path / "in")
    saved = load_file(tmp_path / "in/model.safetensors")
    for scale in ("weight_scale", "input_scale"):
        assert len({saved[f"{ATTENTION}.{name}_proj.{scale}"].item() for name in "qkv"}) == 3
    bundle = tank_export.build(tmp_path / "in", tmp_path / "bundle", target="cpu", kv_dtype="fp8")
    logits = torch.tensor(tank_runtime.load(bundle).logits(TOKENS))
    assert_same_rounding(logits, theirs(model, Fp8Cache(KV_SCALES)))
    for wrong in (None, Fp8Cache(KV_SCALES[::-1])):
        with pytest.raises(AssertionError):
            assert_same_rounding(logits, theirs(model, wrong))


@pytest.mark.parametrize("name", ["fp8 from transformers", "fbgemm", "compressed-tensors blocks"])
def test_fused_projections_share_out_their_scales(tmp_path, name):
    torch.manual_seed(0)
    config = transformers.Phi3Config(**SHAPE, pad_token_id=0, initializer_range=0.1)
    phi = SimpleNamespace(folder=tmp_path / "phi", model=transformers.Phi3ForCausalLM(config).eval())
    phi.model.save_pretrained(phi.folder)
    expected = theirs(publish(phi, LAYOUTS[name], tmp_path / "in"))
    assert_same_rounding(ours(tmp_path / "in"), expected)


def test_kv_scales_alone_are_doubled_for_fnuz(toy, tmp_path):
    fn = tank_export.convert(toy.folder, tmp_path / "fn.safetensors", kv_dtype="fp8", fp8_format="fn")
    fnuz = tank_export.convert(fn, tmp_path / "fnuz.safetensors", target="gfx942")
    again = tank_export.convert(fnuz, tmp_path / "again.safetensors", target="gfx942")
    first, second, third = (load_file(f)["blk.1.kv_cache.quantizer:rscale"] for f in (fn, fnuz, again))
    assert second == third == 2 * first


def nan_codes(byte):
    return torch.full((96, 96), byte, dtype=torch.uint8).view(FP8)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("quark", {f"{Q}.output_scale": torch.ones(())}, f"has {Q}.output_scale, which the model would not"),
        ("quark", {f"{Q}.weight_scale": None}, f"lacks {Q}.weight_scale"),
        ("quark", {f"{Q}.input_scale": None}, f"lacks {Q}.input_scale"),
        ("quark", {f"{ATTENTION}.v_proj.output_scale": None}, f"lacks {ATTENTION}.v_proj.output_scale"),
        ("quark", {f"{Q}.weight_scale": torch.ones(96)}, rf"{Q}.weight_scale is f32\[96\]"),
        ("quark", {f"{Q}.weight_scale": torch.ones((), dtype=torch.uint8)}, f"{Q}.weight_scale is u8"),
        ("quark", {f"{Q}.weight_scale": torch.tensor(torch.inf)}, f"{Q}.weight_scale is not positive"),
        ("quark", {f"{Q}.input_scale": torch.zeros(())}, f"{Q}.input_scale is not positive"),
        ("quark", {f"{Q}.weight_zero_point": torch.ones(())}, f"{Q}.weight_zero_point is not zero"),
        ("quark", {f"{Q}.weight": nan_codes(0x7F)}, f"{Q}.weight holds NaN"),
        ("quark", {f"{Q}.weight": nan_codes(0xFF)}, f"{Q}.weight holds NaN"),
        ("quark", {f"{Q}.weight": torch.ones(96, 96)}, f"has {Q}.input_scale, {Q}.weight_scale"),
        ("modelopt", {f"{ATTENTION}.k_proj.k_scale": torch.ones(2)}, "k_scale is f32.*Only one scale"),
        ("fbgemm", {f"{Q}.input_scale": torch.ones(())}, f"has {Q}.input_scale"),
        ("fbgemm", {f"{Q}.weight_scale_inv": torch.ones(96, 1)}, f"has {Q}.weight_scale_inv"),
        ("fp8 blocks", {f"{Q}.weight_scale_inv": torch.ones(2, 2)}, r"the shape \[1, 1\]"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_named_and_nothing_is_written(toy, tmp_path, name, changes, named):
    publish(toy, LAYOUTS[name], tmp_path / "in")
    tensors = load_file(tmp_path / "in/model.safetensors") | changes
    save_file({k: t.clone() for k, t in tensors.items() if t is not None}, tmp_path / "in/model.safetensors")
    with pytest.raises(SourceError, match=named):
        tank_export.convert(tmp_path / "in", tmp_path / "out.irpa")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        (compressed({"type": "int"}, None), "calls for weight_packed tensors"),
        (compressed({"num_bits": 6}, None), "weights.num_bits is 6"),
        (compressed({"group_size": 32}, None), "weights.strategy is 'group'"),
        (compressed({}, {"symmetric": False}), "input_activations.symmetric"),
        (compressed({}, None, format="dense"), "format is 'dense'"),
        (compressed({}, None, transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed({}, None, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (quark({"dtype": "fp4"}, {}), "weight.dtype is 'fp4'"),
        (quark({"qscheme": "per_channel", "ch_axis": 1}, {}), "ch_axis"),
        (quark({}, {}, algo_config=[{"name": "rotation", "r4": True}]), "algo_config.r4"),
        (quark({}, {}, export={"weight_format": "fake_quantized"}), "fake_quantized"),
        ({"quant_method": "modelopt"} | modelopt("W4A8_AWQ")["hf_quant_config.json"], "'W4A8_AWQ'"),
        ({"quant_method": "modelopt"} | modelopt("FP8", "INT8")["hf_quant_config.json"], "'INT8'"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(toy, tmp_path, config, named):
    publish(toy, LAYOUTS["quark"], tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    with pytest.raises(SourceError, match=named):
        open_source(tmp_path)
