"""Models that transformers defines, run eagerly. tests/export/trace/test_any_model.py compiles them."""

import dataclasses
import json
import random
import re
import shutil

import pytest
import torch

import tank_export
from benchmarks.any_model.toys import VOCAB, toy_model
from sharktank_like.fields import Fields
from sharktank_like.layers.base import Layer
from sharktank_like.layers.traced import Compute
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.saved_config import read_saved_config
from sharktank_like.sources.source import Code, Source
from support.packed_toys import write_packed
from support.published import LAYOUTS, publish
from support.references import TOKENS, distance, ours
from support.toys import edit_config, write_tokenizer
from tank_export.building.plan import make_plan
from tank_runtime.errors import OptionError, SourceError, TankError

FEW = [3 + token % (VOCAB - 4) for token in TOKENS]
OWN_CODE = """
import pathlib, torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

pathlib.Path({mark!r}).touch()

class MineConfig(LlamaConfig):
    model_type = "mine"

class Mlp(LlamaMLP):
    def forward(self, x):
        return super().forward({change})

class MineForCausalLM(LlamaForCausalLM):
    config_class = MineConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[1].mlp = Mlp(config)
"""


def traced(folder, trusted=False):
    return open_source(Source(folder, code=Code("transformers", trusted)))


def logits(checkpoint, tokens=TOKENS):
    return eager.logits(Transformer(checkpoint), tokens)


def saved(model_type, folder, **settings):
    """Returns the toy's logits."""
    (model := toy_model(model_type, **settings)).save_pretrained(folder)
    with torch.no_grad():
        return model(input_ids=torch.tensor([FEW]), use_cache=False).logits[0]


@pytest.fixture
def with_code(toy, tmp_path, monkeypatch):
    """Copies the toy, with code of its own that changes the input of one MLP."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")

    def write(change):
        folder = shutil.copytree(toy.folder, tmp_path / tmp_path.name)
        (folder / "mine.py").write_text(OWN_CODE.format(mark=str(tmp_path / "ran"), change=change))
        code = {"AutoConfig": "mine.MineConfig", "AutoModelForCausalLM": "mine.MineForCausalLM"}
        edit_config(folder, model_type="mine", architectures=["MineForCausalLM"], auto_map=code)
        return folder

    return write


def test_llama_becomes_the_ops_of_its_family(toy):
    checkpoint = traced(toy.folder)
    assert not list(checkpoint.config.network.each(Compute))
    assert [len(section.statements) for section in checkpoint.config.sections] == [1, 5, 5, 1]
    torch.testing.assert_close(logits(checkpoint), ours(toy.folder))


def test_its_seeded_weights_have_the_sizes_of_its_family(toy):
    def gains(checkpoint):
        layers = checkpoint.config.network.each(Layer)
        sizes = [size for layer in layers for size in layer.seeded_sizes(2).values()]
        return sorted(size.gain for size in sizes if size.gain != 1)

    assert gains(traced(toy.folder)) == gains(open_source(toy.folder)) != []


@pytest.mark.parametrize("model_type", ["gpt2", "xlm-roberta", "gpt_oss", "glm4_moe_lite"])
def test_logits_survive_a_parameter_file(model_type, tmp_path):
    expected = saved(model_type, tmp_path / "toy")
    tank_export.convert(tmp_path / "toy", tmp_path / "toy.irpa", model_impl="transformers", target="cpu")
    torch.testing.assert_close(logits(open_source(tmp_path / "toy.irpa"), FEW), expected, atol=1e-4, rtol=0)


def test_damaged_code_in_a_parameter_file_is_refused_or_opens(tmp_path):
    saved("gpt2", tmp_path)
    checkpoint, rng, outcomes = open_source(tmp_path), random.Random(0), set()
    text = json.dumps(dataclasses.asdict(checkpoint.config))
    spots = [match.start() for match in re.finditer(r"\w", text[: text.index("transformer.h.1")])]
    for at in rng.sample(spots[200:], 60):
        damaged = text[:at] + rng.choice("019xe") + text[at + 1 :]
        try:
            config = read_saved_config(Fields.from_json(damaged, "file"))
            dataclasses.replace(checkpoint, config=config).check("file")
            outcomes.add("opens")
        except SourceError:
            outcomes.add("refused")
    assert outcomes == {"opens", "refused"}


def test_a_table_of_positions_that_starts_late_ends_early(tmp_path):
    saved("roberta", tmp_path)
    assert open_source(tmp_path).config.max_seq_len == 126


@pytest.mark.parametrize("name", ["AWQ", "GPTQ, desc_act", "fp8 static", "fp8 blocks"])
def test_a_quantized_checkpoint_keeps_its_codes(toy, tmp_path, name):
    publish(toy, LAYOUTS[name], tmp_path) if name in LAYOUTS else write_packed(toy, name, tmp_path)
    checkpoint, own = traced(tmp_path), open_source(tmp_path)
    assert list(checkpoint.formats.values()) == list(own.formats.values())
    assert checkpoint.has_kv_scales == own.has_kv_scales
    torch.testing.assert_close(logits(checkpoint), logits(own), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("gpt2", {"quant": "fp8-static"}), ("qwen2_moe", {"quant": "int8", "head_quant": "int8"})],
)
def test_quantizing_with_calibration(model_type, options, tmp_path):
    expected, text = saved(model_type, tmp_path, vocab_size=320), tmp_path / "text.txt"
    write_tokenizer(tmp_path)
    text.write_text("The quick brown fox jumps over the lazy dog. " * 30)
    checkpoint = make_plan(tmp_path, {"target": "cpu", "calibration": str(text)} | options, False).checkpoint
    linears = {name for name in checkpoint.config.matrices() if name.startswith("blk.")}
    assert linears - checkpoint.formats.keys() == checkpoint.config.routers
    assert 1e-4 < distance(logits(checkpoint, FEW), expected) < 0.2


@pytest.mark.parametrize(
    ("model_type", "named"),
    [
        ("lfm2", r"model\.layers\.0 \(Lfm2DecoderLayer\), it keeps a state"),
        ("llama4_text", r"layers\.0\.self_attn \(Llama4TextAttention\), its attention mask"),
        ("gpt_neox_japanese", r"layers\.0 .* attention interface"),
    ],
)
def test_a_refusal_names_the_module(model_type, named, tmp_path):
    toy_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(SourceError, match=named):
        traced(tmp_path)


def test_own_code_runs_only_if_it_is_trusted(with_code, toy, tmp_path, tank):
    folder = with_code("x.flip(-1)")
    for impl in ("auto", "transformers"):
        error = tank("convert", folder, "-o", tmp_path / "a.irpa", "--model-impl", impl, status=2)
        assert "--trust-remote-code" in error
    assert not (tmp_path / "ran").exists()
    tank("convert", folder, "-o", tmp_path / "a.irpa", "--trust-remote-code")
    (tmp_path / "ran").unlink()
    assert distance(ours(tmp_path / "a.irpa"), ours(toy.folder)) > 0.1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("x + 0.02 * x.roll(1, 1)", r"model\.layers\.1 \(LlamaDecoderLayer\), tank's results differ"),
        ("x * (1 + 0.01 * torch.arange(x.shape[1])[:, None])", r"model\.layers\.1 .*differ"),
        ("x if x.sum() > 0 else -x", r"model\.layers\.1\.mlp \(Mlp\), it branches"),
    ],
)
def test_a_model_that_tank_would_get_wrong_is_refused(with_code, change, named):
    with pytest.raises(SourceError, match=named):
        traced(with_code(change), trusted=True)


def test_the_comparison_reaches_beyond_the_window(tmp_path, monkeypatch):
    """The window is longer than the sequences that start at zero, and tank is made to miss it."""
    from sharktank_like import ops
    from sharktank_like.sources.transformers import stand_ins

    saved("mistral", tmp_path, sliding_window=1500, max_position_embeddings=4096)
    assert traced(tmp_path).config.window == 1500
    softmax = ops.Softmax
    monkeypatch.setattr(stand_ins.ops, "Softmax", lambda scale, window, cap: softmax(scale, window + 4))
    with pytest.raises(SourceError, match=r"model\.layers\.0 .*differ"):
        traced(tmp_path)


def test_options_that_do_not_fit(tmp_path):
    saved("gpt2", tmp_path)
    with pytest.raises(SourceError, match=r"unknown architecture 'gpt2'\. Leave out --model-impl tank"):
        make_plan(tmp_path, {"model_impl": "tank"}, False)
    with pytest.raises(OptionError, match="--rope-theta"):
        make_plan(tmp_path, {"rope_theta": 5.0}, False)
    with pytest.raises(OptionError, match="needs a checkpoint's folder"):
        make_plan("llama-3.2-1b", {"model_impl": "transformers"}, False)
    with pytest.raises(OptionError, match="no GGUF form"):
        tank_export.convert(tmp_path, tmp_path / "out.gguf")
    with pytest.raises(TankError, match="this one has none"):
        tank_export.convert(tmp_path, tmp_path / "out", format="hf")
    edit_config(tmp_path, n_layer=10**12)
    with pytest.raises(SourceError, match="n_layer is 1000000000000"):
        open_source(tmp_path)
    edit_config(tmp_path, n_layer=3)
    with pytest.raises(SourceError, match=r"transformer\.h\.3\..* would not use"):
        open_source(tmp_path)
