"""Checkpoint folders as people have them, and the errors for those that cannot be used."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tank_export
from sharktank_like.sources.opening import open_source
from support.family_toys import longrope
from support.toys import write_toy
from tank_runtime.errors import SourceError

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    write_toy(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "modèle à moi")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_with_a_bom_crlf_nulls_and_quoted_numbers(original, folder, encoding):
    edit_config(folder, hidden_size="96", rms_norm_eps="1e-5", head_dim=None, tie_word_embeddings="false")
    edit_config(folder, sliding_window=None, num_hidden_layers=2.0, a_note_of_my_own="hello")
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1)
        path.write_text(text, encoding=encoding, newline="\r\n")
    checkpoint = open_source(folder)
    assert checkpoint.config == open_source(original).config
    assert json.loads(checkpoint.assets["tokenizer.json"].decode())["model"]["type"] == "BPE"


def test_a_read_only_folder_of_links_with_a_latin_1_name(original, tmp_path):
    (folder := tmp_path / os.fsdecode(b"mod\xe8le")).mkdir()
    for file in original.iterdir():
        (folder / file.name).symlink_to(file)
    folder.chmod(0o555)
    before = sorted(folder.iterdir()), folder.stat().st_mtime_ns
    converted = [
        tank_export.convert(each, tmp_path / f"{i}.irpa") for i, each in enumerate((original, folder))
    ]
    assert converted[0].read_bytes() == converted[1].read_bytes()
    assert (sorted(folder.iterdir()), folder.stat().st_mtime_ns) == before


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_the_declared_dtype_is_honoured(folder, key):
    edit_config(folder, **{"dtype": None} | {key: "bfloat16"})
    assert open_source(folder).dtype == "bf16"


def test_eos_ids_come_from_every_file(folder):
    edit_config(folder, eos_token_id=7)
    (folder / "generation_config.json").write_text('{"eos_token_id": [9, 7, -1]}')
    assert open_source(folder).config.eos_token_ids == (7, 9, 2)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mine"}, "unknown architecture 'mine'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"rope_parameters": {"mrope_section": [2, 2, 4]}}, "mrope_section"),
        ({"rope_scaling": {"rope_theta": 5}}, "contradicts"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "many"}, "vocab_size must be a whole number"),
        ({"num_key_value_heads": 4}, "4 key-value heads"),
        ({"num_attention_heads": 0}, "heads is 0"),
        ({"num_hidden_layers": 10**12}, "layers is 1000000000000"),
        ({"rope_parameters": longrope(8) | {"original_max_position_embeddings": 2**63}}, "original length"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 2**32 + 4}, "window must be"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\..*not use"),
    ],
)
def test_a_config_that_cannot_be_followed_is_named(folder, changes, named):
    edit_config(folder, **changes)
    with pytest.raises(SourceError, match=named):
        open_source(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{DOWN}.weight": None}, f"lacks {DOWN}.weight"),
        ({"lm_head.weight": None}, "lacks lm_head.weight"),
        ({f"{DOWN}.weight_scale": torch.ones(())}, f"has {DOWN}.weight_scale"),
        ({f"{DOWN}.weight": torch.ones(160, 96)}, rf"{DOWN}.weight is f32\[160, 96\].*\[96, 160\]"),
        ({f"{DOWN}.weight": torch.ones(96, 160, dtype=torch.int8)}, f"{DOWN}.weight is I8"),
        ({f"{DOWN}.weight": torch.ones(96, 160).to(torch.float8_e4m3fn)}, f"{DOWN}.weight is fp8_fn"),
    ],
)
def test_a_missing_unused_or_misshapen_tensor_is_named(folder, changes, named):
    edit_tensors(folder, changes)
    with pytest.raises(SourceError, match=named):
        open_source(folder)


def test_redundant_tensors_of_old_checkpoints_are_accepted(folder):
    table = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    edit_config(folder, tie_word_embeddings=True)
    edit_tensors(folder, {"lm_head.weight": table, "model.layers.0.self_attn.rotary_emb.inv_freq": table[0]})
    assert "output.weight" not in open_source(folder).tensors


@pytest.mark.parametrize(
    ("name", "damage", "named"),
    [
        ("model.safetensors", lambda data: data[:-1], "model.safetensors is truncated or damaged"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "model.safetensors is truncated"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("config.json", lambda data: data[:40], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "config.json.*table of settings"),
        ("tokenizer.json", lambda data: b"{}", "tokenizer.json is not a valid tokenizer"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage, named):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(SourceError, match=named):
        open_source(folder)


@pytest.mark.parametrize("token", [2**31, 3])
def test_an_absurd_or_repeated_token_id_is_refused_when_converting(folder, tmp_path, token):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["a"] = token
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(SourceError, match=r"à moi/tokenizer\.json is damaged"):
        tank_export.convert(folder, tmp_path / "toy.irpa")


@pytest.mark.parametrize(("shard", "named"), [("../x.safetensors", "outside"), ("gone.safetensors", "gone")])
def test_a_shard_must_be_in_the_folder(folder, shard, named):
    (folder / "model.safetensors").rename(folder.parent / "x.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(SourceError, match=named):
        open_source(folder)


def test_pickles_are_not_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(SourceError, match="does not load pickle"):
        open_source(folder)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["model.bin", "model.pt", "model.safetensors", "model.irpa"])
def test_a_pickle_is_not_run_under_any_name(tmp_path, name):
    torch.save(Touch(tmp_path / "ran"), tmp_path / name)
    with pytest.raises(SourceError, match=name):
        open_source(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_code_beside_a_checkpoint_is_not_run(folder):
    (folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w')", encoding="utf-8")
    edit_config(folder, auto_map={"AutoConfig": "mine.Config"})
    assert all(tensor.load().numel() for tensor in open_source(folder).tensors.values())
    assert not (folder / "ran").exists()


def test_an_unknown_source_lists_the_presets():
    with pytest.raises(SourceError, match=r"llama-3\.1-8b-fp8"):
        open_source("llama-9")
