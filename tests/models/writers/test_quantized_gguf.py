"""Quantized GGUF files from `tank convert`, against llama.cpp's quantizer, reader and kernels."""

import ctypes
import itertools
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
import torch

import tank_export
from sharktank_like import quantize
from sharktank_like.formats import ggml
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.quantize.calibrate import Calibration
from sharktank_like.quantize.divergence import kl_divergence
from sharktank_like.quantize.sensitivity import measure_effects
from sharktank_like.sources.opening import open_source
from sharktank_like.writers.gguf_blocks import WRITTEN, join_blocks
from sharktank_like.writers.gguf_mixes import MIXES
from support.family_toys import TOYS, seeded_tokens, write_family
from support.gguf_vocabularies import llama_logits
from support.references import distance
from tank_export.building.calibration import BUILT_IN_TEXT as TEXT
from tank_export.building.calibration import calibration_text
from tank_runtime.errors import OptionError

TOKENS = seeded_tokens(64)
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
SHORT = {"calibration": TEXT, "calibration_samples": 4}


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def types_of(file):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(file).items()}


def values_of(file):
    return {name: gguf.dequantize(t.data, t.tensor_type) for name, t in tensors_of(file).items()}


def by_llama_cpp(source, mix):
    api = pytest.importorskip("llama_cpp")
    settings, output = api.llama_model_quantize_default_params(), source.with_name(f"theirs-{mix}.gguf")
    settings.ftype = gguf.LlamaFileType[f"MOSTLY_{mix.upper()}{'_MOE' * (mix == 'mxfp4')}"]
    settings.nthread = 1
    assert not api.llama_model_quantize(bytes(source), bytes(output), ctypes.byref(settings))
    return output


def divergence(folder, file):
    return kl_divergence(open_source(folder), open_source(file), [seeded_tokens(256)])


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows fit K-quants. As in trained models, a few of its channels are large."""
    folder = tmp_path_factory.mktemp("wide")
    model = write_family(folder, "llama", **WIDE)
    for name, parameter in model.named_parameters():
        if "layernorm" in name:
            parameter.data[::16] *= 4
            parameter.data /= 1.5
    model.save_pretrained(folder)
    tank_export.convert(folder, folder / "f32.gguf")
    return folder


@pytest.mark.parametrize("kind", WRITTEN)
def test_joining_blocks_undoes_taking_them_apart(kind):
    block, generator = ggml.BLOCKS[kind], torch.Generator().manual_seed(0)
    raw = torch.randint(256, (3, 2 * sum(block.sizes.values())), generator=generator, dtype=torch.uint8)
    assert torch.equal(join_blocks(kind, block.codes(raw), block.factors(raw)), raw)


@pytest.mark.parametrize("mix", MIXES)
def test_a_mix_has_llama_cpps_types_and_no_more_error(wide, tmp_path, mix):
    ours = tank_export.convert(wide, tmp_path / "ours.gguf", gguf_type=mix.upper())
    theirs = by_llama_cpp(wide / "f32.gguf", mix)
    assert types_of(ours) == types_of(theirs)
    assert len({gguf.GGUFReader(f).fields["general.file_type"].contents() for f in (ours, theirs)}) == 1
    assert divergence(wide, ours) <= 1.001 * divergence(wide, theirs)
    read_back = eager.logits(Transformer(open_source(ours)), TOKENS).numpy()
    assert distance(llama_logits(ours, TOKENS), read_back) < 0.08


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        (
            "llama",
            {"num_hidden_layers": 17, "intermediate_size": 32, "head_dim": 4, "tie_word_embeddings": True},
        ),
        ("llama", {"num_hidden_layers": 17, "hidden_size": 64, "head_dim": 4}),
        ("mixtral", {"num_local_experts": 8, "intermediate_size": 32}),
        ("phi3", {"intermediate_size": 32}),
    ],
)
def test_types_follow_llama_cpps_rules_for_depth_experts_and_short_rows(
    tmp_path, model_type, settings, monkeypatch
):
    write_family(tmp_path, model_type, **WIDE | settings)
    unquantized = tank_export.convert(tmp_path, tmp_path / "f32.gguf")
    # Only the types matter here.
    monkeypatch.setattr(
        "sharktank_like.writers.gguf_matrices.GgufTensors.encode",
        lambda self, name, kind, _: np.zeros(self.size(name, kind), np.uint8),
    )
    for mix in MIXES:
        ours = tank_export.convert(tmp_path, tmp_path / "ours.gguf", gguf_type=mix)
        assert types_of(ours) == types_of(by_llama_cpp(unquantized, mix)), mix


@pytest.mark.parametrize("kind", WRITTEN)
def test_a_file_comes_back_from_irpa_with_the_same_tensors(wide, tmp_path, kind):
    first = tank_export.convert(wide, tmp_path / "a.gguf", tensor_type=[f"attn={kind}", "ffn_up=f16"])
    second = tank_export.convert(tank_export.convert(first, tmp_path / "a.irpa"), tmp_path / "b.gguf")
    assert types_of(first) == types_of(second) and types_of(first)["blk.1.attn_k.weight"] == kind.upper()
    assert all(np.array_equal(t.data, tensors_of(second)[name].data) for name, t in tensors_of(first).items())


@pytest.mark.parametrize(
    ("first", "options", "second", "kind"),
    [
        ("a.irpa", {"quant": "int4", "group_size": 64}, None, "Q4_0"),
        ("a.irpa", {"quant": "int8"}, "q8_0", "Q8_0"),
        ("a.gguf", {"gguf_type": "iq4_nl"}, "q8_0", "Q8_0"),
        ("a.gguf", {"gguf_type": "q4_k_s"}, "q5_k_m", "Q5_K"),
        ("a.gguf", {"gguf_type": "q3_k_m"}, "q6_k", "Q6_K"),
        ("a.gguf", {"tensor_type": "attn_q=mxfp4"}, "q4_k_m", "MXFP4"),
    ],
)
def test_codes_stay_wherever_the_type_holds_them(wide, tmp_path, first, options, second, kind):
    before = tank_export.convert(wide, tmp_path / first, **options)
    after = tank_export.convert(before, tmp_path / "b.gguf", gguf_type=second)
    assert types_of(after)["blk.1.attn_q.weight"] == kind
    old, new = (
        quantize.dequantize(open_source(f), "f32").tensors["blk.1.attn_q.weight"] for f in (before, after)
    )
    assert torch.equal(old.load(), new.load())


@pytest.mark.parametrize("mix", ["q4_k_m", "iq4_xs", "q2_k"])
def test_calibration_lowers_the_divergence(wide, tmp_path, tank, mix):
    plain = tank_export.convert(wide, tmp_path / "plain.gguf", gguf_type=mix)
    file, manual = tmp_path / "tuned.gguf", tmp_path / "manual.txt"
    manual.write_text("".join(topics.values())[:40_000], encoding="utf-8")
    table = tank("convert", wide, "-o", file, "--gguf-type", mix, "--calibration", manual, "--json")
    text = calibration_text(open_source(wide), {"calibration": manual}, "a test")
    assert text.held_out and not any(run in text.sequences for run in text.held_out)
    assert table["bytes"] == file.stat().st_size == plain.stat().st_size
    ours, theirs = (
        kl_divergence(open_source(wide), open_source(other), text.held_out)
        for other in (plain, by_llama_cpp(wide / "f32.gguf", mix))
    )
    assert table["kl_divergence"] < min(0.8 * ours, 0.6 * theirs)


def test_the_closing_table_gives_the_kl_of_transformers(toy, tmp_path, tank):
    file = tmp_path / "toy.gguf"
    lines = tank("convert", toy.folder, "-o", file, "--gguf-type", "q4_0", "--calibration", TEXT).splitlines()
    table = {line[:18].strip(): line[18:].split() for line in lines}
    written, terms = Transformer(open_source(file)), []
    for run in calibration_text(open_source(toy.folder), {"calibration": TEXT}, "a test").held_out:
        p = toy.model(torch.tensor([run])).logits[0].detach().log_softmax(1)
        terms.append((p.exp() * (p - eager.logits(written, run).log_softmax(1))).sum(1))
    assert float(table["KL from the source"][0]) == pytest.approx(torch.cat(terms).mean().item(), rel=0.01)
    bits = 8 * file.stat().st_size / toy.model.num_parameters()
    assert table["output"] == [str(file)] and float(table["bits a weight"][0]) == pytest.approx(
        bits, abs=0.01
    )


def test_each_expert_has_the_moments_of_its_own_tokens(tmp_path):
    model = write_family(tmp_path, "qwen3_moe")
    experts, seen = model.model.layers[1].mlp.experts, []
    with torch.no_grad(), experts.register_forward_pre_hook(lambda _, given: seen.extend(given)):
        model(torch.tensor([TOKENS]))
    inputs = []
    for expert, weights in enumerate(experts.gate_up_proj.detach()):
        gate, up = (seen[0][(seen[1] == expert).any(1)] @ weights.T).chunk(2, 1)
        inputs.append(torch.nn.functional.silu(gate) * up)
    found = Calibration(open_source(tmp_path), [TOKENS], moments=True).moments("blk.1.ffn_down_exps").products
    # What all experts share drops out of a difference.
    for a, b in itertools.pairwise(range(len(inputs))):
        assert distance(found[a] - found[b], inputs[a].T @ inputs[a] - inputs[b].T @ inputs[b]) < 0.05


def test_a_target_size_is_filled_and_beats_the_mix_of_that_size(wide, tmp_path):
    mixed = tank_export.convert(wide, tmp_path / "mixed.gguf", gguf_type="q4_k_m")
    size = mixed.stat().st_size
    chosen = tank_export.convert(wide, tmp_path / "chosen.gguf", target_size=f"{size / 1000}kB")
    assert 0.98 * size < chosen.stat().st_size <= size
    assert divergence(wide, chosen) < 0.9 * divergence(wide, mixed)
    fixed = tank_export.convert(
        wide, tmp_path / "chosen.gguf", target_size=size, tensor_type={"ffn_up": "q8_0"}
    )
    assert types_of(fixed)["blk.0.ffn_up.weight"] == "Q8_0" and fixed.stat().st_size <= size


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("llama", "token_embd"),
        ("llama", "blk.0.attn_v"),
        ("llama", "output"),
        ("gemma4_text", "token_embd_per_layer"),
    ],
)
def test_a_matrixs_measured_effect_is_the_kl_that_it_causes(tmp_path, model_type, name):
    write_family(tmp_path, model_type, **({"enable_moe_block": False} if "gemma" in model_type else {}))
    source, runs = open_source(tmp_path), torch.tensor(seeded_tokens(512)).view(4, -1).tolist()
    rounded = quantize.store(source, [name], quantize.WeightFormat.in_groups("q5_0"))
    predicted = measure_effects(source, runs)(name, ["q5_0"])["q5_0"]
    assert 0.6 < predicted / kl_divergence(source, rounded, runs) < 1.5


@pytest.mark.parametrize("model_type", TOYS)
def test_calibration_and_measuring_reach_every_matrix_of_a_family(tmp_path, model_type):
    write_family(tmp_path, model_type)
    source = open_source(tmp_path)
    config, calibration = source.config, Calibration(source, [TOKENS], moments=True)
    names = [n for n in config.matrices() if n not in config.routers | config.unquantized_matrices]
    assert all(calibration.moments(name).products.any() for name in names if name.startswith("blk."))
    effects = measure_effects(source, [TOKENS])
    # An indexer only ranks keys, so no gradient reaches it.
    measured = [n for n in names if "indexer" not in n and config.matrices()[n][1] % 32 == 0]
    assert [name for name in measured if not effects(name, ["q8_0"])] == []


def test_moments_follow_columns_that_gguf_reorders(tmp_path):
    write_family(tmp_path, "qwen3_5_text")
    exact, errors = values_of(tank_export.convert(tmp_path, tmp_path / "f32.gguf")), []
    tiled, name = open_source(tmp_path / "f32.gguf"), "blk.0.ssm_out"
    moments = Calibration(
        tiled, calibration_text(open_source(tmp_path), SHORT, "a test").sequences, True
    ).moments(name)
    for options in ({}, SHORT):
        found = values_of(tank_export.convert(tmp_path, tmp_path / "q.gguf", gguf_type="q4_0", **options))
        errors.append(moments.output_energy(torch.tensor(found[name + ".weight"] - exact[name + ".weight"])))
    assert errors[1] < 0.9 * errors[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_type": "q_proj=q8_0"}, "q_proj matches no matrix"),
        ({"tensor_type": "attn_q=q4_k_m"}, "must be PATTERN=TYPE"),
        ({"tensor_type": "*.attn_q=q8_0"}, "must be a regular expression"),
        ({"target_size": "4.5"}, "must be a size such as"),
        ({"target_size": "20kB"}, "needs at least 0.1"),
        ({"target_size": "1MB", "gguf_type": "q4_0"}, "Give one of them"),
        ({"calibration": TEXT, "gguf_type": "f16"}, "--calibration has no effect"),
        ({"calibration_length": 64, "gguf_type": "q4_0"}, "no effect without --calibration"),
    ],
)
def test_bad_options_are_named(toy, tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        tank_export.convert(toy.folder, tmp_path / "out.gguf", **options)
    assert not list(tmp_path.iterdir())
