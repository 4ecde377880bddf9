"""LoRA adapters at run time and merged, against peft."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tank_export
import tank_runtime
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from support.adapters import BLOCK, CONFIG, WEIGHTS, as_torchtune, write_adapter
from support.family_toys import ORIGINAL, longrope, reference_logits, write_family, write_with_images
from support.gguf_toys import write_foreign
from support.references import TOKENS, distance, greedy
from support.toys import SHAPE, write_toy
from tank_export.building import build_cache
from tank_runtime.bundle.manifest import LoraOrder, LoraSite
from tank_runtime.cli import main
from tank_runtime.errors import OptionError, RequestError, SourceError
from tank_runtime.lora import read_adapter

Q = "base_model.model.model.layers.0.self_attn.q_proj"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def adapters(toy, tmp_path_factory):
    patterns = {"rank_pattern": {"k_proj": 2, r"layers\.1\..*_proj": 5}, "alpha_pattern": {"v_proj": 40}}
    settings = {
        "all": {"r": 8, "lora_alpha": 16, "target_modules": [*BLOCK, "lm_head"]},
        "rslora": {"r": 16, "lora_alpha": 32, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
        "patterns": {"r": 3, "lora_alpha": 12, "target_modules": BLOCK, "dtype": torch.bfloat16, **patterns},
        "half": {"r": 1, "target_modules": ["up_proj"], "layers_to_transform": [1], "dtype": torch.float16},
    }
    made = {
        name: write_adapter(toy.model, tmp_path_factory.mktemp(name), **s) for name, s in settings.items()
    }
    folder = as_torchtune(made["all"].folder, tmp_path_factory.mktemp("torchtune"))
    return made | {"torchtune": SimpleNamespace(**vars(made["all"]) | {"folder": folder})}


@pytest.fixture(scope="module")
def model(toy_bundle, adapters):
    return tank_runtime.load(toy_bundle(), adapters={name: each.folder for name, each in adapters.items()})


def merged_logits(source, adapter, file, **options):
    tank_export.convert(source, file, merge_lora=adapter, target="cpu", **options)
    return eager.logits(Transformer(open_source(file)), TOKENS)


@pytest.mark.parametrize("name", ["all", "rslora", "patterns", "half", "torchtune"])
def test_logits_match_peft(model, toy, adapters, name, tmp_path):
    expected = adapters[name].logits
    assert distance(model.logits(TOKENS), expected) > 0.01
    assert distance(model.logits(TOKENS, adapter=name), expected) < 1e-4
    assert distance(merged_logits(toy.folder, adapters[name].folder, tmp_path / "m.irpa"), expected) < 1e-4


def test_one_batch_mixes_adapters_and_keeps_their_prefixes_apart(model, toy, adapters):
    names = ["all", None, "rslora", "patterns"]
    expected = [greedy(adapters[name].model if name else toy.model, TOKENS, 8) for name in names]
    assert len(set(map(tuple, expected))) == len(names)
    for _ in range(2):
        results = model.generate([TOKENS] * len(names), max_tokens=8, ignore_eos=True, adapter=names)
        assert [result.token_ids for result in results] == expected
    assert "".join(model.stream(TOKENS, max_tokens=8, ignore_eos=True, adapter="all")) == results[0].text
    assert model.adapters == {name: slot for slot, name in enumerate(adapters)}


def test_over_a_quantized_base(toy, toy_bundle, adapters, tmp_path):
    adapter = adapters["all"]
    model = tank_runtime.load(toy_bundle(quant="fp8"), adapters={"all": adapter.folder})
    merged = merged_logits(toy.folder, adapter.folder, tmp_path / "m.irpa", quant="fp8")
    with torch.no_grad():
        rounding = distance(model.logits(TOKENS), toy.model(torch.tensor([TOKENS])).logits[0])
    for logits in (model.logits(TOKENS, "all"), merged):
        assert (
            distance(logits, adapter.logits) < 1.5 * rounding < distance(model.logits(TOKENS), adapter.logits)
        )


def test_over_a_gguf_base_with_longrope_and_fused_projections(tmp_path):
    rope = longrope(6) | {"partial_rotary_factor": 0.75}
    base = write_family(
        tmp_path / "toy", "phi3", rope_parameters=rope, original_max_position_embeddings=ORIGINAL
    )
    file = write_foreign(tmp_path / "toy.gguf", base, lambda name: gguf.GGMLQuantizationType.Q8_0)
    adapter = write_adapter(base, tmp_path / "adapter", r=4, target_modules=["qkv_proj", "gate_up_proj"])
    bundle = tank_export.build(file, tmp_path / "bundle", target="cpu", dtype="f32", page_size=16)
    model = tank_runtime.load(bundle, adapters={"a": adapter.folder})
    assert distance(model.logits(TOKENS), reference_logits(base, TOKENS)) < 1e-4
    assert (
        distance(model.logits(TOKENS, "a"), adapter.logits)
        < 1e-4
        < distance(model.logits(TOKENS), adapter.logits)
    )
    # The sequence outgrows the original length on the way, and every key is then rotated anew.
    tokens = TOKENS[: ORIGINAL - 4]
    (completion,) = model.generate([tokens], 12, ignore_eos=True, adapter="a")
    for token in completion.token_ids:
        assert token == reference_logits(adapter.model, tokens)[-1].argmax()
        tokens.append(token)


def test_a_config_with_a_bom_nulls_and_quoted_values(toy_bundle, adapters, tmp_path):
    folder = shutil.copytree(adapters["rslora"].folder, tmp_path / "réglé à part")
    quoted = {"r": "16", "lora_alpha": "32", "use_rslora": "True", "use_dora": "false", "peft_type": None}
    text = json.dumps(json.loads((folder / CONFIG).read_text()) | quoted, indent=1)
    (folder / CONFIG).write_text(text, "utf-8-sig", newline="\r\n")
    model = tank_runtime.load(toy_bundle(), adapters={"a": folder})
    assert distance(model.logits(TOKENS, "a"), adapters["rslora"].logits) < 1e-4
    (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SourceError, match="Git LFS pointer"):
        tank_runtime.load(toy_bundle(), adapters={"a": folder})


def test_rslora_scales_by_the_root_of_the_rank(adapters):
    linears = {f"blk.{i}.attn_{x}": LoraSite(0, 96, n) for i in (0, 1) for x, n in (("q", 96), ("v", 32))}
    factors = read_adapter(adapters["rslora"].folder, linears, LoraOrder())["blk.0.attn_q"][0]
    saved = load_file(adapters["rslora"].folder / WEIGHTS)[f"{Q}.lora_B.weight"]
    np.testing.assert_array_equal(factors.b, 8 * saved.numpy())


def test_fused_projections(toy, toy_bundle, tmp_path):
    """A Phi-3 with the toy's weights is the same model, so its adapter fits the toy's bundle."""
    state = toy.model.state_dict()
    fusions = {"self_attn.qkv_proj": ("self_attn", "qkv"), "mlp.gate_up_proj": ("mlp", ("gate", "up"))}
    for layer in ("model.layers.0", "model.layers.1"):
        for fused, (module, parts) in fusions.items():
            weights = [state.pop(f"{layer}.{module}.{part}_proj.weight") for part in parts]
            state[f"{layer}.{fused}.weight"] = torch.cat(weights)
    phi = transformers.Phi3ForCausalLM(transformers.Phi3Config(**SHAPE, pad_token_id=0))
    phi.load_state_dict(state)
    adapter = write_adapter(phi, tmp_path, r=4, lora_alpha=16, target_modules=["qkv_proj", "gate_up_proj"])
    model = tank_runtime.load(toy_bundle(), adapters={"phi": tmp_path})
    assert distance(model.logits(TOKENS, "phi"), adapter.logits) < 1e-4


def test_merging_into_a_tied_head_leaves_the_embedding_alone(tmp_path):
    base = write_toy(tmp_path / "base", tie_word_embeddings=True)
    adapter = write_adapter(base, tmp_path / "adapter", r=4, lora_alpha=32, target_modules=["lm_head"])
    assert (
        distance(merged_logits(tmp_path / "base", adapter.folder, tmp_path / "m.irpa"), adapter.logits) < 1e-4
    )


def test_merging_into_quantized_weights_needs_a_format(toy, adapters, tmp_path):
    source, adapter = (
        tank_export.convert(toy.folder, tmp_path / "q.irpa", quant="fp8-weight"),
        adapters["all"],
    )
    with pytest.raises(OptionError, match="--quant"):
        merged_logits(source, adapter.folder, tmp_path / "m.irpa")
    assert (
        distance(merged_logits(source, adapter.folder, tmp_path / "m.irpa", quant="none"), adapter.logits)
        < 0.2
    )


def test_the_build_cache_follows_the_adapters_content(toy, adapters, tmp_path, monkeypatch):
    monkeypatch.setenv("TANK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(build_cache, "build_quickly", lambda *args, **options: None)
    folder = shutil.copytree(adapters["all"].folder, tmp_path / "adapter")

    def entry():
        return build_cache.cached_bundle(str(toy.folder), merge_lora=folder)

    seen = {entry(), entry(), build_cache.cached_bundle(str(toy.folder))}
    for name in (CONFIG, WEIGHTS):
        shutil.copy(adapters["half"].folder / name, folder)
        seen.add(entry())
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"bias": "all"}, {}, "biases"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "base weights"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"lora_alpha": None}, {}, "lora_alpha"),
        ({"r": 0}, {}, "from 1 to"),
        ({"r": 4}, {}, "rank 4"),
        ({"rank_pattern": {"(": 2}}, {}, "not a valid"),
        ({}, {f"{Q}.lora_magnitude_vector": torch.ones(96)}, "DoRA"),
        ({}, {f"{Q}.lora_B.bias": torch.ones(96)}, "bias"),
        ({}, {"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(8, 320)}, "embedding"),
        ({}, {"base_model.model.model.norm.weight": torch.ones(96)}, "whole weight"),
        ({}, {"base_model.model.lm_head.base_layer.weight": torch.ones(321, 96)}, "321"),
        ({}, {f"{Q.replace('0', '2')}.lora_A.weight": torch.ones(8, 96)}, r"layers\.2.*matches no linear"),
        ({}, {"transformer.h.0.attn.c_attn.lora_A.weight": torch.ones(8, 96)}, "c_attn matches no linear"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(8, 64)}, r"q_proj.lora_A has the shape \[8, 64\]"),
        ({}, {f"{Q}.lora_A.weight": torch.full((8, 96), torch.nan)}, "NaN"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(8, 96, dtype=torch.int8)}, "I8"),
        ({}, {f"{Q}.lora_B.weight": None}, "lacks lora_B"),
    ],
)
def test_an_adapter_that_would_give_other_results_is_refused(
    toy_bundle, adapters, tmp_path, settings, tensors, message
):
    source = adapters["all"].folder
    (tmp_path / CONFIG).write_text(json.dumps(json.loads((source / CONFIG).read_text()) | settings))
    kept = {name: t for name, t in (load_file(source / WEIGHTS) | tensors).items() if t is not None}
    save_file(kept, tmp_path / WEIGHTS)
    with pytest.raises(SourceError, match=message):
        tank_runtime.load(toy_bundle(), adapters={"bad": tmp_path})


def test_missing_and_damaged_files(toy_bundle, adapters, tmp_path):
    def refused(message, path=tmp_path):
        with pytest.raises(SourceError, match=message):
            tank_runtime.load(toy_bundle(), adapters={"bad": path})

    refused("does not exist", tmp_path / "absent")
    refused(f"no {CONFIG}")
    shutil.copy(adapters["all"].folder / CONFIG, tmp_path)
    refused(f"no {WEIGHTS}")
    (tmp_path / "adapter_model.bin").write_bytes(b"")
    refused("pickle")
    (tmp_path / WEIGHTS).write_bytes((adapters["all"].folder / WEIGHTS).read_bytes()[:-9])
    refused("truncated")
    save_file({}, tmp_path / WEIGHTS)
    refused("no LoRA weights")


def test_bad_names(model, toy_bundle):
    with pytest.raises(RequestError, match=r"'sql'.*Loaded: all"):
        model.generate([TOKENS], adapter="sql")
    with pytest.raises(RequestError, match="2 names for 1"):
        model.generate([TOKENS], adapter=["all", None])
    with pytest.raises(OptionError, match="names to paths"):
        tank_runtime.load(toy_bundle(), adapters="folder")


def test_the_command_needs_no_torch(model, toy_bundle, adapters):
    arguments = ["generate", str(toy_bundle()), "--prompt", "Hello", "--max-tokens", "6", "--json"]
    arguments += ["--lora", str(adapters["patterns"].folder)]
    code = (
        f"import sys; from tank_runtime.cli import main; main({arguments}); assert 'torch' not in sys.modules"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    expected = greedy(adapters["patterns"].model, model.tokenizer.encode("Hello", add_special_tokens=True), 6)
    assert json.loads(printed)["token_ids"] == expected
    assert main([*arguments[:-1], "absent"]) == 2


@pytest.mark.parametrize("more", [{}, {"modules_to_save": ["multi_modal_projector"]}])
def test_a_gemma_adapter_that_also_adapts_the_vision_tower(tmp_path, caplog, more):
    base = write_with_images(tmp_path / "toy", "gemma3")
    adapter = write_adapter(base, tmp_path / "adapter", r=8, target_modules=["q_proj", "v_proj"], **more)
    logits = merged_logits(tmp_path / "toy", adapter.folder, tmp_path / "merged.irpa")
    assert distance(logits, adapter.logits) < 1e-4 < distance(reference_logits(base, TOKENS), adapter.logits)
    left_out = sum("language_model" not in name for name in load_file(adapter.folder / WEIGHTS))
    assert f"the {left_out} tensors of" in caplog.text and "vision_tower" in caplog.text and left_out
