"""--calibration, --keep-unquantized, and the errors that a conversion records."""

import json

import pytest
import torch

import tank_export
from sharktank_like import progress, quantize
from sharktank_like.formats import CODED, SCHEMES
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.quantize.calibrate import Calibration
from sharktank_like.quantize.compensate import Compensator
from sharktank_like.quantize.moments import Moments
from sharktank_like.sources.opening import open_source
from support.toys import write_toy
from tank_export.building.calibration import BUILT_IN_TEXT as TEXT
from tank_export.building.calibration import calibration_text
from tank_runtime.cli import main
from tank_runtime.errors import OptionError

TOKENS = torch.randint(3, 320, (48,), generator=torch.Generator().manual_seed(4)).tolist()


def round_to_fp6(values):
    return CODED["fp6"].nearest(values)


def matrix(checkpoint, name):
    return quantize.dequantize(checkpoint, "f32").tensors[name + ".weight"].load()


def correlated(tokens, seed):
    mixing = torch.randn(200, 200, generator=torch.Generator().manual_seed(0)) / torch.arange(1, 201)[:, None]
    return torch.randn(tokens, 200, generator=torch.Generator().manual_seed(seed)) @ mixing


@pytest.mark.parametrize(("tokens", "share"), [(4000, 0.33), (10, 1.0)])
def test_compensation_helps_on_inputs_that_it_has_not_seen(tokens, share):
    seen, unseen, rows = correlated(tokens, 1), correlated(1000, 2), torch.empty(64, 200)
    rows.normal_(std=6, generator=torch.Generator().manual_seed(4))
    rounded = Compensator(Moments((seen.T @ seen)[None], torch.tensor([tokens]))).round(rows, round_to_fp6)
    assert torch.equal(rounded, round_to_fp6(rounded))
    ours, plain = (((result - rows) @ unseen.T).square().sum() for result in (rounded, round_to_fp6(rows)))
    assert ours < share * plain


@pytest.mark.parametrize("products", [torch.zeros(200, 200), torch.arange(200.0).diag()])
def test_without_correlation_rounding_is_to_nearest(products):
    rows = correlated(8, 5)
    assert torch.equal(
        Compensator(Moments(products[None], torch.tensor([100]))).round(rows, round_to_fp6),
        round_to_fp6(rows),
    )


@pytest.mark.parametrize("options", [*({"quant": s} for s in SCHEMES), {"head_quant": "fp8"}], ids=str)
def test_calibration_lowers_the_output_error_of_every_scheme(toy, tmp_path, options):
    plain = open_source(tank_export.convert(toy.folder, tmp_path / "plain.irpa", **options))
    tuned = open_source(tank_export.convert(toy.folder, tmp_path / "tuned.irpa", calibration=TEXT, **options))
    assert {k: t.type for k, t in tuned.tensors.items()} == {k: t.type for k, t in plain.tensors.items()}
    name, path = ("blk.1.attn_output", "model.layers.1.self_attn.o_proj")
    if "head_quant" in options:
        name, path = "output", "lm_head"
    linear, inputs = toy.model.get_submodule(path), []
    with torch.no_grad(), linear.register_forward_pre_hook(lambda _, x: inputs.append(x[0][0])):
        for sequence in calibration_text(plain, {"calibration": TEXT}, "a test").sequences:
            toy.model(torch.tensor([sequence]))
    x, weight = torch.cat(inputs), linear.weight.detach()
    before, after = (
        (x @ (matrix(c, name) - weight).T).norm() / (x @ weight.T).norm() for c in (plain, tuned)
    )
    assert after < 0.95 * before
    assert tuned.quantization_errors()[name]["output_error"] == pytest.approx(after.item(), rel=0.05)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.irpa", {"quant": "fp8-static", "head_quant": "fp8"}),
        ("out.gguf", {"gguf_type": "q4_0"}),
        ("out", {"format": "hf", "quant": "int4"}),
    ],
)
def test_a_calibrated_conversion_runs_each_layer_once_and_says_so(tmp_path, monkeypatch, name, options):
    write_toy(tmp_path / "toy", tie_word_embeddings=True)
    seen, block = [], Transformer.block
    monkeypatch.setattr(
        Transformer,
        "block",
        lambda self, i, *rest: seen.append((i, progress._bars[-1].desc)) or block(self, i, *rest),
    )
    tank_export.convert(tmp_path / "toy", tmp_path / name, calibration=TEXT, calibration_samples=2, **options)
    assert seen == [(i, f"Calibrating layer {i + 1} of 2") for i in (0, 1) for _ in range(3)]


def test_moments_do_not_depend_on_the_order_of_asking(toy):
    forwards, backwards = (Calibration(open_source(toy.folder), [TOKENS], moments=True) for _ in range(2))
    names = ["blk.0.attn_k", "blk.1.ffn_down", "output"]
    expected = {name: forwards.moments(name).products for name in names}
    assert all(torch.equal(backwards.moments(name).products, expected[name]) for name in reversed(names))


@pytest.mark.parametrize("scheme", ["fp8-static", "fp6"])
def test_chosen_layers_stay_unquantized(toy, tmp_path, scheme):
    file, patterns = (
        tmp_path / "out.irpa",
        ["--keep-unquantized", "blk.0,attn_k", "--keep-unquantized", "*_up"],
    )
    assert main(["convert", str(toy.folder), "-o", str(file), "--quant", scheme, *patterns]) == 0
    checkpoint, source = open_source(file), open_source(toy.folder)
    quantized = {f"blk.1.{name}" for name in ("attn_q", "attn_v", "attn_output", "ffn_gate", "ffn_down")}
    assert {name.removesuffix(".weight:qs") for name in checkpoint.tensors if ":qs" in name} == quantized
    assert checkpoint.quantization_errors().keys() == quantized
    assert torch.equal(matrix(checkpoint, "blk.1.attn_k"), matrix(source, "blk.1.attn_k"))
    logits, wide = (eager.logits(Transformer(c), TOKENS) for c in (checkpoint, source))
    assert 0 < (logits - wide).norm() / wide.norm() < 0.1

    again = open_source(tank_export.convert(file, tmp_path / "again.irpa", keep_unquantized="ffn_down"))
    assert again.quantization_errors().keys() == quantized - {"blk.1.ffn_down"}
    assert torch.equal(again.tensors["blk.1.ffn_down.weight"].load(), matrix(checkpoint, "blk.1.ffn_down"))


def test_a_tied_head_answers_to_both_its_names(tmp_path):
    write_toy(tmp_path, tie_word_embeddings=True)
    for pattern in ("output", "token_embd"):
        file = tank_export.convert(
            tmp_path, tmp_path / "out.irpa", head_quant="fp8", keep_unquantized=pattern
        )
        assert open_source(file).fp8_dtype is None


@pytest.mark.parametrize(
    ("quant", "pattern"), [("fp8", "blk.0,blk.10"), ("fp8", "q_proj"), ("fp8", "output"), ("keep", "blk.0")]
)
def test_a_pattern_that_matches_nothing_is_named(toy, tmp_path, quant, pattern):
    with pytest.raises(OptionError, match=f"--keep-unquantized {pattern.split(',')[-1]} matches no layer"):
        tank_export.convert(toy.folder, tmp_path / "out.irpa", quant=quant, keep_unquantized=pattern)
    assert not list(tmp_path.iterdir())


def test_inspect_shows_each_layers_error(toy, toy_bundle, capsys):
    bundle, weight = toy_bundle(quant="fp8"), toy.model.model.layers[1].mlp.up_proj.weight
    error = (matrix(open_source(bundle), "blk.1.ffn_up") - weight).norm() / weight.norm()
    for path in (bundle, bundle / "params.irpa"):
        capsys.readouterr()
        assert main(["inspect", str(path), "--json"]) == 0
        errors = json.loads(capsys.readouterr().out)["quantization_errors"]
        assert len(errors) == 14
        assert errors["blk.1.ffn_up"] == {"weight_error": pytest.approx(error.item(), rel=1e-4)}
        assert main(["inspect", str(path)]) == 0
        assert f"{errors['blk.1.ffn_up']['weight_error']:.4g}" in capsys.readouterr().out
