"""A compiled Gemma 4: two pools, layers that read another's cache, per-layer embeddings and experts."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import tank_export
import tank_runtime
from sharktank_like.quantize.calibrate import Calibration
from sharktank_like.sources.opening import open_source
from support.adapters import write_adapter
from support.family_toys import reference_logits, seeded_tokens, write_family
from support.references import TOKENS, distance, greedy, ours, typical_distance
from support.toys import edit_config
from tank_export.building.api import build_quickly
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.device.batch import Batch
from tank_runtime.device.session import Session
from tank_runtime.errors import OptionError, SourceError

LONG = seeded_tokens(70)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return SimpleNamespace(folder=folder, model=write_family(folder, "gemma4_text"))


@pytest.fixture(scope="module")
def bundle(gemma, tmp_path_factory):
    return tank_export.build(
        gemma.folder, tmp_path_factory.mktemp("out"), target="cpu", dtype="f32", page_size=4
    )


def edited(gemma, folder, without=(), **changes):
    edit_config(shutil.copytree(gemma.folder, folder, dirs_exist_ok=True), without, **changes)
    return folder


def test_replies_with_preemption_and_from_the_prefix_cache(gemma, bundle):
    prompts, model = [LONG[:count] for count in (1, 8, 21, 30)], tank_runtime.load(bundle, 20)
    assert distance(model.logits(LONG), reference_logits(gemma.model, LONG)) < 1e-4
    expected = [greedy(gemma.model, prompt, 20) for prompt in prompts]
    for _ in range(2):
        assert [reply.token_ids for reply in model.generate(prompts, 20, ignore_eos=True)] == expected
    assert model.engine.scheduler.preemptions > 0 and model.engine.scheduler.cached_tokens > 0
    assert [pool.layers for pool in model.manifest.model.pools] == [(0,), (1,)]
    assert model.manifest.model.part_windows == (12, 0)


def test_the_logits_of_rows_that_do_not_follow_each_other(gemma, bundle):
    """The layers that read another's cache compute these rows alone."""
    session, outputs = Session(bundle, read_manifest(bundle)), np.array([69, 3, 40, 41, 3], np.int32)
    rows = np.array([(token, i, 0, -1, len(LONG)) for i, token in enumerate(LONG)], np.int32)
    # Each of the 18 pages from page 1 on has two parts.
    logits = session.logits(Batch(rows, np.arange(2, 38, dtype=np.int32), outputs), session.new_cache(19))
    assert distance(logits, reference_logits(gemma.model, LONG)[outputs]) < 1e-4


def test_layers_that_share_a_cache_stay_in_one_stage(gemma, bundle):
    """Layers 2 and 3 read the caches of 0 and 1, so there is nowhere to cut."""
    with pytest.raises(OptionError, match="at most 1 stages, not 2: layers that share state"):
        tank_runtime.load(bundle, devices=["cpu", "cpu"])


def test_stages_hand_on_the_inputs_of_later_layers(tmp_path):
    kinds = ["sliding_attention"] * 2 + ["full_attention", "sliding_attention", "full_attention"]
    settings = {"num_hidden_layers": 5, "layer_types": kinds, "tie_word_embeddings": True}
    theirs = write_family(tmp_path, "gemma4_text", **settings, enable_moe_block=False)
    bundle = build_quickly(tmp_path, tmp_path / "bundle", target="cpu", dtype="f32", page_size=4)
    model = tank_runtime.load(bundle, devices=["cpu", "cpu"])
    assert model._session.layers == range(1, 5)
    assert distance(model.logits(LONG), reference_logits(theirs, LONG)) < 1e-4
    with pytest.raises(OptionError, match=r"with layer 2, which shares state.* can start with 1"):
        tank_runtime.load(bundle, devices=["cpu", "cpu"], layer_split=[2, 3])


def test_an_adapter(gemma, bundle, tmp_path):
    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "per_layer_input_gate"]
    adapter = write_adapter(gemma.model, tmp_path, r=4, lora_alpha=32, target_modules=targets)
    model = tank_runtime.load(bundle, adapters={"a": adapter.folder})
    assert distance(model.logits(TOKENS, adapter="a"), adapter.logits) < 1e-4
    assert distance(model.logits(TOKENS), adapter.logits) > 0.05


def test_verify(bundle, tank):
    assert tank("verify", bundle, "--json")["passed"]


@pytest.mark.parametrize("scheme", ["fp8-static", "int8"])
def test_quantized_with_its_tables(gemma, tmp_path, scheme):
    file = tank_export.convert(gemma.folder, tmp_path / "out.irpa", quant=scheme, head_quant="int8")
    assert "token_embd_per_layer" in open_source(file).formats
    assert typical_distance(ours(file), reference_logits(gemma.model, TOKENS)) < 0.25


def test_calibration_gives_each_sequence_its_own_shared_cache(gemma):
    def moments(*sequences):
        return Calibration(open_source(gemma.folder), sequences, True).moments("blk.3.attn_output").products

    assert distance(moments(LONG[:30], LONG[30:60]), moments(LONG[:30]) + moments(LONG[30:60])) < 1e-5


def test_the_config_and_the_spare_tensors_of_googles_checkpoints(gemma, tmp_path, caplog):
    settings = {
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
    }
    tensors = load_file(edited(gemma, tmp_path, ["per_layer_config"], **settings) / "model.safetensors")
    spare = {
        "model.layers.3.self_attn.k_proj.weight": tensors["model.layers.1.self_attn.k_proj.weight"].clone()
    }
    save_file(tensors | spare, tmp_path / "model.safetensors")
    assert distance(ours(tmp_path), reference_logits(gemma.model, TOKENS)) < 1e-5
    assert "do not use their 1 tensors" in caplog.text


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_kv_shared_layers": 3}, "an earlier one of its kind"),
        ({"per_layer_config": {"1": {"head_dim": 32}}}, "the same for each full layer"),
        ({"per_layer_config": {"1": {"intermediate_size": 32}}}, "intermediate_size"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"vocab_size_per_layer_input": 7}, "must equal vocab_size"),
    ],
)
def test_what_cannot_be_followed_is_named(gemma, tmp_path, changes, named):
    with pytest.raises(SourceError, match=named):
        open_source(edited(gemma, tmp_path, **changes))
