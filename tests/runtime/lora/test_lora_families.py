"""Adapters that PEFT makes for each family as it is published, at run time and merged."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tank_runtime
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.ops.batching import ADAPTER
from sharktank_like.sources.opening import open_source
from support import llama_cpp_converter
from support.adapters import WEIGHTS, write_adapter
from support.family_toys import Apart, reference_logits
from support.published_toys import PUBLISHED, write_published
from support.references import TOKENS, distance, greedy
from tank_export.building.api import build_quickly
from tank_export.building.describing import describe_model
from tank_export.building.merging import merge_lora
from tank_runtime.errors import SourceError
from tank_runtime.lora import pack_adapters

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following rank_pattern")
ALL_LINEAR = {"r": 3, "lora_alpha": 12, "target_modules": "all-linear"}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
#: These have the modules of another toy.
LEFT_OUT = (
    "Llama 2",
    "Llama 3.1",
    "Qwen2.5 with YaRN",
    "DeepSeek-R1-0528-Qwen3-8B",
    "Kimi K2",
    "GLM-4.5-Air",
)


def all_linear(name):
    """PEFT refuses the output of Nemotron's Mamba-2, and latent linears that are only identities."""
    targets = r".*(?<!out)_proj" if "Super" in name else r".*(?<!out)(?<!latent)_proj"
    return ALL_LINEAR | ({"target_modules": targets} if "Nemotron" in name else {})


def logits_at_run_time(checkpoint, folder):
    model = Transformer(checkpoint)
    step = eager.fresh_step(model, TOKENS)
    step.adapters = torch.from_numpy(pack_adapters([folder], describe_model(model, (1,))))
    step.rows[:, ADAPTER] = 0
    with torch.no_grad():
        return model.forward(step)


def assert_gives_pefts_logits(source, adapter):
    checkpoint = open_source(source, widen_to="f32")
    merged = merge_lora(checkpoint, {"merge_lora": adapter.folder, "quant": "none"})
    assert distance(eager.logits(Transformer(checkpoint), TOKENS), adapter.logits) > 0.003
    assert distance(eager.logits(Transformer(merged), TOKENS), adapter.logits) < 2e-5
    assert distance(logits_at_run_time(checkpoint, adapter.folder), adapter.logits) < 2e-5


@pytest.mark.parametrize("name", [name for name in PUBLISHED if name not in LEFT_OUT])
def test_all_linear(name, tmp_path, caplog):
    adapter = write_adapter(write_published(tmp_path, name), tmp_path / "adapter", **all_linear(name))
    assert_gives_pefts_logits(tmp_path, adapter)
    keys = load_file(adapter.folder / WEIGHTS)
    if any("language_model" in key for key in keys):
        assert f"leaves out the {sum('language_model' not in key for key in keys)} tensors" in caplog.text


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("gpt-oss", [*STACKS, "router.weight"]),
        ("Qwen3.5-MoE", [*STACKS, "mlp.gate.weight"]),
        ("Gemma 4 26B-A4B", STACKS),
        ("Granite with a shared expert", [*STACKS, "router.weight"]),
        ("Nemotron 3 Super", ["experts.up_proj", "experts.down_proj"]),
        ("Mixtral", ["1.mlp.experts.down_proj"]),
        ("Mixtral", ["0.mlp.experts.gate_up_proj"]),
    ],
)
def test_experts_and_routers_as_target_parameters(name, parameters, tmp_path):
    patterns = {
        "rank_pattern": {"down_proj": 5, r"(gate|router)\.weight": 2},
        "target_modules": r"(?!.*vision).*o_proj",
    }
    settings = ALL_LINEAR | patterns | {"target_parameters": parameters}
    assert_gives_pefts_logits(
        tmp_path, write_adapter(write_published(tmp_path, name), tmp_path / "a", **settings)
    )


def test_experts_that_are_modules_of_their_own_as_in_transformers_4(tmp_path):
    model = write_published(tmp_path, "Qwen3-MoE")
    for layer in model.model.layers:
        layer.mlp.experts = Apart(layer.mlp.experts)
    targets = [f"{expert}.{name}_proj" for expert in (0, 3, 4) for name in ("gate", "up", "down")]
    settings = {"target_modules": targets, "rank_pattern": {r"3\.up_proj": 7}}
    adapter = write_adapter(model, tmp_path / "adapter", **ALL_LINEAR | settings)
    assert_gives_pefts_logits(tmp_path, adapter)
    tensors = load_file(adapter.folder / WEIGHTS)
    save_file(
        {key.replace(".4.", ".5."): tensor for key, tensor in tensors.items()}, adapter.folder / WEIGHTS
    )
    with pytest.raises(SourceError, match=r"experts\.5\..* matches no linear"):
        logits_at_run_time(open_source(tmp_path), adapter.folder)


def test_on_the_files_of_llama_cpps_converter(tmp_path):
    """It reorders the heads of delta nets, splits `kv_b_proj` and renames Granite's MLP."""
    adapters = {}
    for name in ("Qwen3.5-MoE", "DeepSeek V3", "Granite 4.0 Micro", "Nemotron 3 Nano"):
        model = write_published(tmp_path / name, name)
        adapters[name] = write_adapter(model, tmp_path / name / "adapter", **all_linear(name))
    llama_cpp_converter.convert([[tmp_path / name, tmp_path / f"{name}.gguf"] for name in adapters])
    for name, adapter in adapters.items():
        assert_gives_pefts_logits(tmp_path / f"{name}.gguf", adapter)


def test_keys_and_values_of_layers_that_share_a_cache_are_left_out(tmp_path, caplog):
    model = write_published(tmp_path, "Gemma 4 E2B")
    # The first releases of transformers with Gemma 4 had these modules, and never called them.
    model.model.language_model.layers[4].self_attn.k_proj = torch.nn.Linear(96, 32, bias=False)
    targets = {"target_modules": r".*language_model.*\.[qk]_proj"}
    assert_gives_pefts_logits(tmp_path, write_adapter(model, tmp_path / "adapter", **ALL_LINEAR | targets))
    assert "the 2 tensors of k and v in layers that share a cache" in caplog.text


def test_a_bundle_with_experts_and_latent_attention_mixes_adapters(tmp_path):
    base = write_published(tmp_path / "toy", "DeepSeek V3")
    adapters = {
        "all": write_adapter(base, tmp_path / "all", **ALL_LINEAR),
        "attention": write_adapter(
            base, tmp_path / "attention", r=2, lora_alpha=32, target_modules=["kv_b_proj"]
        ),
    }
    options = {"target": "cpu", "dtype": "f32", "page_size": 16, "batch_sizes": (1,), "max_seq_len": 64}
    bundle = build_quickly(tmp_path / "toy", tmp_path / "bundle", **options)
    # Without "all", the adapters tensor has no columns for experts.
    for names in (["attention"], ["attention", "all"]):
        model = tank_runtime.load(bundle, adapters={name: adapters[name].folder for name in names})
        for name in names:
            assert distance(model.logits(TOKENS, name), adapters[name].logits) < 2e-5
    np.testing.assert_allclose(model.logits(TOKENS), reference_logits(base, TOKENS), atol=1e-4)
    expected = [
        greedy(each, TOKENS, 8) for each in (adapters["all"].model, base, adapters["attention"].model)
    ]
    results = model.generate([TOKENS] * 3, 8, ignore_eos=True, adapter=["all", None, "attention"])
    assert [result.token_ids for result in results] == expected and len(set(map(tuple, expected))) == 3
