"""Weights in groups from end to end: compiled, adapted, verified, compared, and written by tank itself."""

import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import tank_export
import tank_runtime
from sharktank_like import quantize
from sharktank_like.formats import GGUF_BLOCKS
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from support.adapters import BLOCK, write_adapter
from support.family_toys import reference_logits, write_family
from support.gguf_toys import WIDE_ROWS, write_foreign
from support.packed_toys import write_packed
from support.references import TOKENS, distance
from support.toys import write_toy
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.device.seeded import seeded_weights
from tank_runtime.errors import OptionError

KINDS = [Type[name.upper()] for name in GGUF_BLOCKS]
#: The types that differ only in their tables from one of these are left out of what is compiled.
MIXED = [kind for kind in KINDS if kind.name not in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ3_S")]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def matrix(source, name):
    return quantize.dequantize(open_source(source), "f32").tensors[f"{name}.weight"].load()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """One file with the types that stay packed, so that no two of q, k and v have the same."""
    folder, given = tmp_path_factory.mktemp("mixed"), {}
    model = write_family(folder, "llama", **WIDE_ROWS)
    file = write_foreign(
        folder / "toy.gguf", model, lambda n: given.setdefault(n, MIXED[len(given) % len(MIXED)])
    )
    assert set(given.values()) == set(MIXED)
    bundle = tank_export.build(file, folder / "bundle", target="cpu", kv_dtype="f32")
    return SimpleNamespace(file=file, model=model, bundle=bundle, logits=reference_logits(model, TOKENS))


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_each_gguf_type_keeps_its_values_and_its_size(kind, tmp_path):
    model = write_family(tmp_path, "qwen2", **WIDE_ROWS, num_hidden_layers=1, vocab_size=330)
    file = write_foreign(tmp_path / "toy.gguf", model, lambda name: kind)
    assert torch.equal(matrix(file, "output"), model.lm_head.weight)
    theirs = sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors)
    assert open_source(file).nbytes < (1.26 if kind.name.startswith(("IQ1", "IQ2", "IQ3")) else 1.06) * theirs


def test_a_mixed_file_runs_as_its_dequantized_weights_do(mixed):
    model = tank_runtime.load(mixed.bundle)
    assert model.manifest.options["packed_inputs"] == "int8"
    assert (mixed.bundle / "params.irpa").stat().st_size < 1.15 * mixed.file.stat().st_size
    assert 1e-4 < distance(model.logits(TOKENS), mixed.logits) < 0.1
    assert model.generate([TOKENS], 1)[0].token_ids == [mixed.logits[-1].argmax()]


def test_with_a_dtype_activations_are_not_rounded(toy, tmp_path):
    """Each linear gathers its input in an order of its own."""
    expected = reference_logits(write_packed(toy, "GPTQ, 8 bits, an order for each", tmp_path / "in"), TOKENS)
    bundle = tank_export.build(tmp_path / "in", tmp_path / "out", target="cpu", dtype="f32")
    assert distance(tank_runtime.load(bundle).logits(TOKENS), expected) < 1e-4


@pytest.mark.thorough
def test_the_portable_bodies_decode_every_type(mixed, tmp_path, monkeypatch):
    monkeypatch.setenv("TANK_CPU", "portable")
    bundle = tank_export.compile(shutil.copytree(mixed.bundle, tmp_path / "bundle"))
    assert not read_manifest(bundle).compiled.tuned
    assert distance(tank_runtime.load(bundle).logits(TOKENS), mixed.logits) < 0.1


def test_an_adapter_at_run_time_and_merged(mixed, tmp_path):
    adapter = write_adapter(mixed.model, tmp_path, r=8, lora_alpha=64, target_modules=[*BLOCK, "lm_head"])
    logits = tank_runtime.load(mixed.bundle, adapters={"a": tmp_path}).logits(TOKENS, adapter="a")
    assert distance(logits, adapter.logits) < 0.1 < 0.5 < distance(mixed.logits, adapter.logits)
    options = {"merge_lora": tmp_path, "dtype": "f32"}
    with pytest.raises(OptionError, match="--quant"):
        tank_export.convert(mixed.file, tmp_path / "merged.irpa", **options)
    merged = tank_export.convert(mixed.file, tmp_path / "merged.irpa", quant="none", **options)
    assert distance(eager.logits(Transformer(open_source(merged)), TOKENS), adapter.logits) < 1e-3


def test_verify_passes_and_finds_other_weights(mixed, tank, tmp_path):
    assert tank("verify", mixed.bundle, "--against", mixed.file, "--json")["passed"]
    (stored,) = (t for t in gguf.GGUFReader(mixed.file).tensors if t.name == "blk.1.attn_k.weight")
    other = shutil.copy(mixed.file, tmp_path / "other.gguf")
    np.memmap(other, np.uint8, "r+", stored.data_offset, 128)[:] ^= 0x55
    assert "blk.1.attn_k" in tank("verify", mixed.bundle, "--against", other, status=1)


def test_inspect_names_each_type(mixed, tank):
    for source in (mixed.file, mixed.bundle):
        assert all(kind.name.lower() in tank("inspect", source) for kind in MIXED)


def test_conversions_lose_nothing_and_diff_compares_values(mixed, tank, tmp_path):
    kept = tank_export.convert(mixed.file, tmp_path / "kept.safetensors")
    tank("diff", kept, mixed.bundle / "params.irpa")
    wide = tank_export.convert(kept, tmp_path / "wide.irpa", quant="none", dtype="f32")
    assert not open_source(wide).formats
    assert distance(eager.logits(Transformer(open_source(wide)), TOKENS), mixed.logits) < 1e-4
    again = tank_export.convert(kept, tmp_path / "again.irpa", quant="int8")
    assert "blk.0.ffn_up" in tank("diff", kept, again, status=1)
    assert distance(matrix(again, "blk.0.ffn_up"), matrix(wide, "blk.0.ffn_up")) < 0.01


@pytest.mark.parametrize(("scheme", "kind"), [("int8", Type.Q8_0), ("int4", Type.Q4_0)])
def test_our_integers_have_the_size_of_llama_cpps_and_less_error(toy, tmp_path, scheme, kind):
    file = tank_export.convert(toy.folder, tmp_path / "out.irpa", quant=scheme, head_quant=scheme)
    stored = open_source(file)
    for name, path in (
        ("blk.1.ffn_down", "model.layers.1.mlp.down_proj"),
        ("token_embd", "model.embed_tokens"),
    ):
        weight = toy.model.get_submodule(path).weight.detach().numpy()
        theirs, error = gguf.quantize(weight, kind), distance(matrix(file, name), weight)
        assert error < distance(gguf.dequantize(theirs, kind), weight)
        assert stored.quantization_errors()[name]["weight_error"] == pytest.approx(error, rel=1e-3)
        assert (
            sum(t.type.nbytes for key, t in stored.tensors.items() if key.startswith(name)) == theirs.nbytes
        )


def test_smaller_groups_lose_less_and_a_last_group_may_be_short(toy, tmp_path):
    weight, errors = toy.model.model.layers[0].mlp.down_proj.weight.detach(), []
    for size in (16, 32, 128, 4096):
        file = tank_export.convert(toy.folder, tmp_path / f"{size}.irpa", quant="int4", group_size=size)
        errors.append(distance(matrix(file, "blk.0.ffn_down"), weight))
    assert errors == sorted(errors) and errors[-1] < 0.12


@pytest.mark.parametrize(
    ("shape", "options", "named"),
    [
        ({}, {"quant": "int4", "group_size": 48}, "multiple of 32"),
        ({}, {"quant": "fp8", "group_size": 32}, "no effect"),
        ({"intermediate_size": 100}, {"quant": "int8"}, "blk.0.ffn_down has 100"),
    ],
)
def test_options_that_cannot_be_followed(tmp_path, shape, options, named):
    write_toy(tmp_path, **shape)
    with pytest.raises(OptionError, match=named):
        tank_export.convert(tmp_path, tmp_path / "out.irpa", **options)


def test_seeded_weights_of_each_type_keep_the_size_of_their_input(mixed):
    checkpoint, parameters = open_source(mixed.file), read_manifest(mixed.bundle).parameters
    raw = seeded_weights(parameters, 0)
    for name, form in checkpoint.formats.items():
        codes, scales = (
            torch.from_numpy(raw[key]).view(dtype).view(parameters[key].shape)
            for key, dtype in ((f"{name}.weight:qs", torch.int32), (f"{name}.weight:d", torch.uint8))
        )
        length = np.linalg.norm(form.dequantize(codes, scales), axis=1).mean()
        assert 0.5 < length / (16 if name == "token_embd" else 1) < 2.2, name


def test_a_module_with_integer_weights(tmp_path):
    torch.manual_seed(0)
    module, x = torch.nn.Sequential(torch.nn.Linear(64, 40), torch.nn.GELU()), torch.randn(5, 64)
    bundle = tank_export.build_module(module, (x,), tmp_path / "out", target="cpu", quant="int8")
    assert 0 < distance(tank_runtime.load_module(bundle)(x.numpy()), module(x).detach()) < 0.02
