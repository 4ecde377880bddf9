"""The quantization schemes, calibration, and the faults that fp8 invites."""

import copy
import itertools
import weakref
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

from sharktank_like import ops, quantize
from sharktank_like.formats import SCHEMES
from sharktank_like.layers import Numerics
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.quantize.calibrate import Calibration
from sharktank_like.sources.opening import open_source
from sharktank_like.tensors import LazyTensor, TensorType
from support.toys import write_toy
from tank_export.building.plan import make_plan
from tank_runtime.errors import OptionError, SourceError

TOKENS = torch.randint(3, 320, (48,), generator=torch.Generator().manual_seed(1)).tolist()
UP = "blk.1.ffn_up"


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    return SimpleNamespace(folder=folder, model=write_toy(folder).requires_grad_(False))


def converted(folder, **options):
    checkpoint = make_plan(folder, {"target": "cpu"} | options, compiled=False).checkpoint
    checkpoint.check("the result")
    return checkpoint


def with_tensor(checkpoint, name, tensor):
    return replace(
        checkpoint, tensors=checkpoint.tensors | {name: LazyTensor(TensorType.of(tensor), tensor.clone)}
    )


def values(checkpoint, name):
    codes, scale = (checkpoint.tensors[f"{name}.weight:{part}"].load() for part in ("qs", "d"))
    return checkpoint.weight_format(name).dequantize(codes, scale)


def fake_quantized(x, scheme, kind):
    """What the scheme does to the rows of `x`, by ml_dtypes."""
    x, largest = x.numpy(), np.float32(ml_dtypes.finfo(kind).max)
    amax = np.abs(x).max() if scheme == "fp8-static" else np.abs(x).max(-1, keepdims=True)
    if scheme == "fp8-block":
        amax = np.empty_like(x)
        for top, left in itertools.product(range(0, len(x), 128), range(0, x.shape[1], 128)):
            amax[top : top + 128, left : left + 128] = np.abs(x[top : top + 128, left : left + 128]).max()
    scale = np.exp2(-np.floor(np.log2(largest / amax))) if scheme == "fp8-pow2" else amax / largest
    if scheme == "fp6":
        scale = scale.astype(np.float16).astype(np.float32)
    return torch.from_numpy((x / scale).clip(-largest, largest).astype(kind).astype(np.float32) * scale)


@pytest.mark.parametrize("fp8", ["fn", "fnuz"])
@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name.startswith("fp")])
def test_weights_are_rounded_as_the_scheme_says(toy, scheme, fp8, monkeypatch):
    monkeypatch.setattr("sharktank_like.quantize.rounding.CHUNK", 1000)
    kind = ml_dtypes.float6_e3m2fn if scheme == "fp6" else getattr(ml_dtypes, f"float8_e4m3{fp8}")
    expected = fake_quantized(toy.model.model.layers[1].mlp.up_proj.weight, scheme, kind)
    assert torch.equal(values(converted(toy.folder, quant=scheme, fp8_format=fp8), UP), expected)


@pytest.mark.parametrize("scheme", ["fp8", "fp8-pow2", "fp8-block", "fp8-weight"])
def test_logits_are_those_of_transformers_with_the_same_rounding(toy, scheme):
    def rounded(x, scheme=scheme):
        return fake_quantized(x, scheme, ml_dtypes.float8_e4m3fn)

    model, tokens = copy.deepcopy(toy.model), TOKENS[:8]
    for linear in model.model.layers.modules():
        if isinstance(linear, torch.nn.Linear):
            linear.weight.data = rounded(linear.weight)
            if scheme != "fp8-weight":
                linear.register_forward_pre_hook(
                    lambda _, inputs: rounded(inputs[0], scheme.removesuffix("-block"))
                )
    logits = eager.logits(Transformer(converted(toy.folder, quant=scheme)), tokens)
    torch.testing.assert_close(logits, model(torch.tensor([tokens])).logits[0], atol=1e-4, rtol=0)


def test_head_quant_covers_the_embedding_and_the_head_and_none_widens_them(toy):
    checkpoint = converted(toy.folder, head_quant="fp8")
    assert UP + ".weight" in checkpoint.tensors
    widened = quantize.dequantize(checkpoint, "f32")
    assert widened.tensors.keys() == open_source(toy.folder).tensors.keys()
    for name, table in (("token_embd", toy.model.model.embed_tokens), ("output", toy.model.lm_head)):
        expected = fake_quantized(table.weight, "fp8", ml_dtypes.float8_e4m3fn)
        assert torch.equal(widened.tensors[name + ".weight"].load(), expected)
    torch.testing.assert_close(*(eager.logits(Transformer(c), TOKENS) for c in (checkpoint, widened)))


def test_calibration_sees_what_transformers_sees(toy):
    model, seen = copy.deepcopy(toy.model), {}
    layer = model.model.layers[1]
    for key, linear in {"attn_qkv": layer.self_attn.k_proj, "ffn_down": layer.mlp.down_proj}.items():
        linear.register_forward_pre_hook(
            lambda _, x, key=key: seen.update({f"blk.1.{key}": x[0].abs().max()})
        )
    cache = model(torch.tensor([TOKENS]), use_cache=True).past_key_values
    seen["blk.1"] = max(cache.layers[1].keys.abs().max(), cache.layers[1].values.abs().max())
    calibration = Calibration(open_source(toy.folder), [TOKENS[:5], TOKENS, TOKENS[:9]], moments=False)
    assert {key: calibration.range(key) for key in seen} == pytest.approx(
        {k: v.item() for k, v in seen.items()}, rel=1e-4
    )


def test_calibration_holds_one_layer_at_a_time(toy):
    source, alive, together = open_source(toy.folder), weakref.WeakValueDictionary(), []

    def tracked(name):
        def note(tensor):
            alive[name] = tensor
            together.append({key.split(".")[1] for key in alive})
            return tensor

        return source.tensors[name].map(note)

    watched = replace(source, tensors={name: tracked(name) for name in source.tensors})
    Calibration(watched, [TOKENS], moments=True).moments("blk.1.ffn_down")
    assert max(map(len, together)) == 1


def test_fn_becomes_fnuz_without_loss(toy):
    fn = converted(toy.folder, quant="fp8-static", fp8_format="fn")
    every_code = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8)
    codes = every_code.repeat(61)[: 160 * 96].reshape(160, 96).view(torch.float8_e4m3fn)
    fn = with_tensor(fn, UP + ".weight:qs", codes)
    fnuz = quantize.convert_fp8(fn, "fp8_fnuz")
    assert fnuz.fp8_dtype == "fp8_fnuz"
    assert torch.equal(values(fnuz, UP), values(fn, UP))
    row, scale = values(fnuz, UP).flatten(), fn.tensors[UP + ".weight:d"].load()
    assert (row[every_code.tolist().index(0x80)], row[0x7E]) == (0, 448 * scale)
    for name in (UP + ".q_input:rscale", "blk.1.kv_cache.quantizer:rscale"):
        assert fnuz.tensors[name].load() == 2 * fn.tensors[name].load()


def test_fnuz_becomes_fn_with_its_largest_codes_intact(toy):
    fnuz = converted(toy.folder, quant="fp8-static", fp8_format="fnuz")
    error = values(quantize.convert_fp8(fnuz, "fp8_fn"), UP) - values(fnuz, UP)
    assert error.abs().max() <= 1.001 * 2.0**-10 * fnuz.tensors[UP + ".weight:d"].load()


@pytest.mark.parametrize(("fp8", "largest"), [("fn", 448), ("fnuz", 240)])
def test_an_activation_far_above_the_calibrated_range_is_clamped(toy, fp8, largest):
    checkpoint = converted(toy.folder, quant="fp8-static", fp8_format=fp8)
    op = ops.Linear(96, (160,), checkpoint.weight_format(UP), "f32", "f32")
    weight, scale, input_scale = (
        checkpoint.tensors[UP + suffix].load() for suffix in (".weight:qs", ".weight:d", ".q_input:rscale")
    )
    out = op(
        x=torch.eye(96)[:1] * 10 * largest * input_scale,
        weight0=weight,
        scale0=scale,
        input_scale=input_scale,
    )
    torch.testing.assert_close(out[0], largest * input_scale * values(checkpoint, UP)[:, 0])

    norm = "blk.0.ffn_norm.weight"
    loud = with_tensor(checkpoint, norm, checkpoint.tensors[norm].load() * 20)
    assert eager.logits(Transformer(loud), TOKENS).isfinite().all()


def test_q_k_and_v_share_an_input_scale_and_keep_their_weight_scales(toy):
    checkpoint, seen = converted(toy.folder, quant="fp8-static"), {}
    names = [f"blk.0.attn_{name}" for name in "qkv"]
    assert len({checkpoint.tensors[name + ".weight:d"].load().item() for name in names}) == 3
    (scale,) = {checkpoint.tensors[name + ".q_input:rscale"].load().item() for name in names}
    eager.logits(Transformer(checkpoint, observer=lambda site, *rest: seen.update({site: rest})), TOKENS)
    op, operands, result = seen["blk.0.attn_qkv"]
    x = (op.normalized(operands) / scale).to(torch.float8_e4m3fn).float() * scale
    torch.testing.assert_close(result, x @ torch.cat([values(checkpoint, name) for name in names]).T)


@pytest.mark.parametrize("kv_dtype", ["fp8_fn", "f16"])
def test_the_cache_is_written_divided_by_its_scale_and_read_multiplied(toy, kv_dtype):
    checkpoint, seen = converted(toy.folder, kv_dtype="fp8"), {}
    checkpoint = with_tensor(checkpoint, "blk.0.kv_cache.quantizer:rscale", torch.tensor(0.05))
    model = Transformer(
        checkpoint, Numerics(kv_dtype=kv_dtype), observer=lambda s, *r: seen.update({s: r[2]})
    )
    step = eager.fresh_step(model, TOKENS[:1])
    model.forward(step)
    value = seen["blk.0.attn_qkv"][0, -32:].reshape(2, 16)
    held = step.pools[0][1].view(2, 2, 2, 32, 16)[0, 1, :, 0].float()
    assert torch.equal(held, (value / 0.05).to(step.pools[0].dtype).float())
    torch.testing.assert_close(seen["blk.0.attention"][0].reshape(2, 3, 16)[:, 0], held * 0.05)


def test_a_calibration_file_is_used_in_any_encoding(toy, tmp_path):
    def scales(**options):
        checkpoint = converted(toy.folder, quant="fp8-static", **options)
        return [t.load().item() for name, t in checkpoint.tensors.items() if name.endswith(":rscale")]

    for encoding in ("utf-8", "utf-16"):
        (tmp_path / encoding).write_text("Déjà vu.\nAgain.", encoding=encoding)
    assert scales(calibration=tmp_path / "utf-8") == scales(calibration=tmp_path / "utf-16") != scales()
    with pytest.raises(OptionError, match="--calibration has no effect"):
        converted(toy.folder, quant="none", calibration=tmp_path / "utf-8")


def test_calibration_without_a_tokenizer_says_so(tmp_path):
    write_toy(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(OptionError, match=r"--kv-dtype fp8.*no tokenizer"):
        converted(tmp_path, kv_dtype="fp8")


@pytest.mark.parametrize("scheme", ["fp8", "fp8-pow2", "fp6"])
def test_zero_and_tiny_rows_stay_finite(toy, scheme):
    weight = toy.model.model.layers[1].mlp.up_proj.weight.clone()
    weight[0], weight[1] = 0, weight[1] * 1e-5
    source = with_tensor(open_source(toy.folder), UP + ".weight", weight)
    error = values(quantize.quantize_blocks(source, scheme, "fp8_fn"), UP) - weight
    assert (error.abs().amax(1) <= weight.abs().amax(1) / 8).all()


def test_weights_that_do_not_fit_are_named(toy):
    def source(value):
        return with_tensor(open_source(toy.folder), UP + ".weight", torch.full((160, 96), value))

    with pytest.raises(SourceError, match=f"{UP}.weight holds NaN"):
        values(quantize.quantize_blocks(source(torch.nan), "fp8", "fp8_fn"), UP)
    with pytest.raises(OptionError, match=f"{UP}.weight has values too large for f16"):
        quantize.cast(source(1e6), "f16").tensors[UP + ".weight"].load()
