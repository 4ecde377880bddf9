"""sharktank's IRPA files: its own samples, and toys in its layout."""

import json

import pytest
import torch

import tank_export
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from support import ROOT
from support.parameter_files import tensors_of, write_sharktank
from support.toys import write_toy
from tank_export.building.plan import make_plan
from tank_runtime.errors import OptionError, SourceError

SAMPLES = ROOT.parent / "shared/sharktank"
TOKENS = torch.randint(3, 320, (200,), generator=torch.Generator().manual_seed(3)).tolist()


def logits(source, tokens=TOKENS, **options):
    plan = make_plan(source, {"target": "cpu"} | options, compiled=False)
    return eager.logits(Transformer(plan.checkpoint, plan.numerics), tokens)


def interleaved(tensors):
    return {
        name: t.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
        if t.ndim and (".attn_q." in name or ".attn_k." in name)
        else t
        for name, t in tensors.items()
    }


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs sharktank's samples")
@pytest.mark.parametrize(("name", "options"), [("toy_f32.irpa", {}), ("toy_fp8.irpa", {"kv_dtype": "fp8"})])
def test_the_samples_give_sharktanks_logits(name, options):
    expected = json.loads((SAMPLES / "expected.json").read_text())[name]
    last = logits(SAMPLES / name, expected["token_ids"], **options)[-1]
    torch.testing.assert_close(last, torch.tensor(expected["last_logits"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("properties", "pairs"),
    [
        ({}, False),
        ({"schema": "GGUF"}, True),
        ({"llama.rope.interleave_emb": True}, True),
        ({"schema": "GGUF", "llama.rope.interleave_emb": False}, False),
    ],
)
def test_rope_rotates_what_the_file_says(toy, tmp_path, properties, pairs):
    tensors = tensors_of(toy.folder)
    file = write_sharktank(
        tmp_path / "toy.irpa", interleaved(tensors) if pairs else tensors, properties, prefix="__SHARK_"
    )
    torch.testing.assert_close(logits(file), toy.model(torch.tensor([TOKENS])).logits[0], atol=1e-4, rtol=0)


def test_interleaved_codes_take_their_row_scales_along(toy, tmp_path):
    ours = tank_export.convert(toy.folder, tmp_path / "ours.irpa", quant="fp8-weight")
    file = write_sharktank(tmp_path / "toy.irpa", interleaved(tensors_of(ours)), {"schema": "GGUF"})
    assert torch.equal(logits(file), logits(ours))


def test_the_architecture_llama3_scales_rope(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 10000.0, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    expected = write_toy(tmp_path, rope_parameters=rope)(torch.tensor([TOKENS])).logits[0]
    file = write_sharktank(
        tmp_path / "toy.irpa", tensors_of(tmp_path), {"general.architecture": "llama3"}, family="llama3"
    )
    torch.testing.assert_close(logits(file), expected, atol=1e-4, rtol=0)


def test_a_missing_rope_base_is_assumed_aloud_unless_it_is_given(toy, tmp_path, caplog):
    file = write_sharktank(tmp_path / "toy.irpa", tensors_of(toy.folder), {"llama.rope.freq_base": None})
    converted = tank_export.convert(file, tmp_path / "out.irpa", rope_theta="1e4")
    assert torch.equal(logits(converted), logits(toy.folder))
    assert not caplog.text
    assert open_source(file).config.rope.theta == 500000
    assert "500000" in caplog.text and "--rope-theta" in caplog.text
    with pytest.raises(OptionError, match="--rope-theta must be"):
        tank_export.convert(file, tmp_path / "out.irpa", rope_theta="nan")


@pytest.mark.parametrize(
    ("tensors", "properties", "layouts", "named"),
    [
        ({}, {"general.architecture": "grok"}, {}, "'grok'"),
        ({}, {"llama.expert_count": 8}, {}, "llama.expert_count is 8"),
        ({}, {"llama.attn_scale": 0.1}, {}, "llama.attn_scale"),
        ({}, {"llama.block_count": None}, {}, "llama.block_count is missing"),
        ({}, {"use_qk_norm": True}, {}, "use_qk_norm"),
        ({}, {}, {"output.weight": {"layout_type": "BlockScaledLayout"}}, "output.weight.*BlockScaledLayout"),
        ({"blk.0.attn_q.q_output:rscale": 0.5}, {}, {}, "has blk.0.attn_q.q_output:rscale"),
        ({"blk.0.attn_q.q_input:scale": 3.0}, {}, {}, "attn_q.q_input:rscale is not the reciprocal"),
        ({"rope_freqs.weight": 1.0}, {}, {}, "rope_freqs.weight"),
    ],
)
def test_what_cannot_be_followed_is_named(toy, tmp_path, tensors, properties, layouts, named):
    static = make_plan(toy.folder, {"quant": "fp8-static", "target": "cpu"}, compiled=False).checkpoint
    tensors = {k: t.load() for k, t in static.tensors.items()} | {
        k: torch.tensor(v) for k, v in tensors.items()
    }
    with pytest.raises(SourceError, match=named):
        open_source(write_sharktank(tmp_path / "toy.irpa", tensors, properties, layouts))
