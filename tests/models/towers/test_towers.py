"""Each family that reads pictures, run eagerly from each kind of source, against transformers."""

import functools
import itertools
import json
import random
import shutil
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tank_export
from sharktank_like.layers.base import Pictures
from sharktank_like.model.eager import fresh_step
from sharktank_like.model.tower import TowerModel
from sharktank_like.model.transformer import Transformer
from sharktank_like.ops.batching import EXTENT
from sharktank_like.sources import mmproj_files
from sharktank_like.sources.gguf import mmproj
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.source import Code, Source
from sharktank_like.sources.towers import take_tower
from support import llama_cpp_converter
from support.family_toys import seeded_tokens
from support.picture_toys import (
    PICTURE_TOYS,
    SQUARE,
    picture_logits,
    prompt_with,
    seeded_pixels,
    write_picture_toy,
)
from tank_export.building.towers import describe_tower
from tank_runtime.device.tower import patches_of
from tank_runtime.engine.state.pictures import PromptPictures
from tank_runtime.errors import OptionError, SourceError


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    @functools.cache
    def toy(name):
        folder = tmp_path_factory.mktemp("toy")
        return folder, write_picture_toy(folder, name)

    return toy


def eager_features(tower, described, pixels):
    model, config = TowerModel(tower, "f32"), tower.config
    x, rope = model.embed(*map(torch.from_numpy, patches_of(described, pixels)))
    rows = torch.tensor([(0, i, 0, -1, len(x)) for i in range(len(x))], dtype=torch.int32)
    pool, streams = torch.zeros(2, *model.layout.page_elements(model.PAGE_SIZE)), [x]
    for layer in range(config.layers):
        attended = model.attend(streams[-1], rope, rows, torch.ones(1, dtype=torch.int32), pool, layer)
        streams.append(model.mlp(attended, layer))
    sources = model.norm(streams[-1]), *(streams[tap + 1] for tap in config.taps)
    return torch.cat(model.project(*(each.view(-1, config.merged_size) for each in sources)), 1)


@torch.no_grad()
def eager_logits(checkpoint, prompt, pictures):
    described, model = describe_tower(checkpoint), Transformer(checkpoint)
    tokens = np.array([described.token_id if token == SQUARE else token for token in prompt])
    placed, places = (
        PromptPictures(described, tokens, pictures),
        torch.zeros(len(tokens), 4, dtype=torch.int32),
    )
    positions = np.concatenate([span.positions for span in placed.spans])
    tokens[positions], places[positions, 0] = described.filler_id, 1 + torch.arange(len(positions)).int()
    places[: len(placed.offsets), 1:] = torch.from_numpy(placed.offsets)
    step = fresh_step(model, tokens.tolist())
    if described.two_way:
        step.rows[:, EXTENT] = 1 + torch.arange(len(tokens))
        for span in placed.spans:
            step.rows[span.start : span.end, EXTENT] = span.end
    features = torch.cat([eager_features(checkpoint.tower, described, each.pixels) for each in pictures])
    step.pictures = Pictures(checkpoint.tower.config.use, features, places)
    return model.forward(step)


def assert_equals_transformers(checkpoint, model, name, tolerance=1e-4):
    text, (first, second, third) = seeded_tokens(20), (seeded_pixels(name, seed) for seed in range(3))
    prompt, pictures = prompt_with(name, text[:5], first, text[5:7], second, text[7:9], third, text[9:])
    wanted = picture_logits(model, prompt, pictures)
    torch.testing.assert_close(eager_logits(checkpoint, prompt, pictures), wanted, atol=tolerance, rtol=0)
    # The toy must be one in which a fault in the tower would show in the text after it.
    others = prompt_with(name, text[:5], first[::-1].copy(), text[5:7], second, text[7:9], third, text[9:])
    assert (picture_logits(model, *others) - wanted)[len(prompt) - 11 :].abs().max() > 1e-3


@pytest.mark.parametrize("name", PICTURE_TOYS)
def test_a_checkpoint_equals_transformers(toys, caplog, name):
    folder, model = toys(name)
    assert_equals_transformers(open_source(folder), model, name)
    assert ("language model only" in caplog.text) == ("audio_config" in PICTURE_TOYS[name][4])


IN_GGUF = [name for name in PICTURE_TOYS if name != "smolvlm"]


@pytest.fixture(scope="module")
def published(toys, tmp_path_factory):
    """The folders of two toys as their makers save them, which is not as transformers does."""
    folders = {}
    for name in ("gemma3", "qwen3_vl_moe"):
        folders[name] = shutil.copytree(toys(name)[0], tmp_path_factory.mktemp("published") / "toy")
        tensors = load_file(file := folders[name] / "model.safetensors")
        tensors = {
            key.replace("vision_tower.", "vision_tower.vision_model."): t for key, t in tensors.items()
        }
        stacks = {
            key: t.mT.contiguous() for key, t in toys(name)[1].state_dict().items() if ".experts." in key
        }
        save_file(tensors | stacks, file)
    return folders


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl_moe"])
def test_the_makers_own_layouts(toys, published, name):
    assert_equals_transformers(open_source(published[name]), toys(name)[1], name)


@pytest.fixture(scope="module")
def converted(toys, published, tmp_path_factory):
    """Each toy's two files as llama.cpp's converter writes them, in a folder of their own."""
    files = {name: tmp_path_factory.mktemp("gguf") / "toy-F32.gguf" for name in IN_GGUF}
    jobs = [(published.get(name) or toys(name)[0], file) for name, file in files.items()]
    towers = [(folder, file.with_name("mmproj-toy-F32.gguf"), "--mmproj") for folder, file in jobs]
    jobs[IN_GGUF.index("qwen3_5")] += ("--no-mtp",)
    llama_cpp_converter.convert(jobs + towers)
    return files


@pytest.mark.parametrize("name", IN_GGUF)
def test_llama_cpp_s_files_equal_transformers(toys, converted, name):
    assert_equals_transformers(open_source(converted[name]), toys(name)[1], name)


def test_an_mmproj_with_the_swapped_names_of_early_converters(toys, converted, tmp_path):
    data = converted["idefics3"].with_name("mmproj-toy-F32.gguf").read_bytes()
    # A name is stored after its length, and the header keeps its size as each pair is swapped.
    for layer, suffix in itertools.product(range(2), ("weight", "bias")):
        names = (f"v.blk.{layer}.ffn_{part}.{suffix}".encode() for part in ("up", "down"))
        up, down = (struct.pack("<Q", len(name)) + name for name in names)
        assert up in data and down in data
        data = down.join(piece.replace(down, up) for piece in data.split(up))
    (tmp_path / "early.gguf").write_bytes(data)
    source = Source(converted["idefics3"], code=Code(mmproj=str(tmp_path / "early.gguf")))
    assert_equals_transformers(open_source(source), toys("idefics3")[1], "idefics3")


def test_an_mmproj_that_is_named_must_fit(toys, converted):
    def opened(model, tower, **code):
        return open_source(Source(model, code=Code(mmproj=str(tower), **code)))

    model, other = converted["idefics3"], converted["gemma3"].with_name("mmproj-toy-F32.gguf")
    with pytest.raises(SourceError, match="not the tower of a llama model"):
        opened(model, other)
    with pytest.raises(SourceError, match="not an mmproj file"):
        opened(model, model)
    with pytest.raises(OptionError, match="--mmproj needs a GGUF source"):
        opened(toys("gemma3")[0], other)
    assert open_source(Source(model, code=Code(text_only=True))).tower is None


@pytest.mark.parametrize(
    ("model", "others", "wanted"),
    [
        ("Smol-256M-Q8_0.gguf", ["mmproj-Smol-256M-Q8_0.gguf", "mmproj-Smol-256M-f16.gguf"], 1),
        ("gemma-3-4b-it-Q4_K_M.gguf", ["gemma-3-4b-it-f16.gguf", "mmproj-model-f16.gguf"], 1),
        ("Q4/Qwen3.5-9B-UD-Q4_K_XL-00001-of-00002.gguf", ["mmproj-BF16.gguf", "mmproj-F16.gguf"], 0),
        ("Qwen3-VL-8B.Q4_K_M.gguf", ["Qwen3-VL-8B.mmproj-f16.gguf", "mmproj-Qwen3-VL-4B-F16.gguf"], 0),
        # These could be another model's.
        ("Qwen3-VL-8B-Instruct-Q4_0.gguf", ["mmproj-Qwen3-VL-8B-Thinking-F16.gguf"], None),
        ("gemma-3-4b-it-Q4_K_M.gguf", ["medgemma-4b-it-Q4_K_M.gguf", "mmproj-F16.gguf"], None),
    ],
)
def test_which_mmproj_belongs_to_a_model(model, others, wanted):
    assert mmproj_files.matching(model, [model, *others]) == (None if wanted is None else others[wanted])


@pytest.mark.parametrize(("name", "suffix"), [("qwen3_vl", ".irpa"), ("gemma4 small", ".safetensors")])
def test_a_parameter_file_keeps_the_tower_and_quantizing_leaves_it_alone(toys, tmp_path, name, suffix):
    (folder, model), file = toys(name), tmp_path / f"toy{suffix}"
    tank_export.convert(folder, file, target="cpu")
    assert_equals_transformers(open_source(file), model, name)
    tank_export.convert(file, small := tmp_path / f"small{suffix}", quant="int8", target="cpu")
    before, after = open_source(file).tower, open_source(small).tower
    assert (after.config, after.processor) == (before.config, before.processor)
    assert all(torch.equal(after.tensors[key].load(), each.load()) for key, each in before.tensors.items())
    tank_export.convert(file, small, text_only=True, target="cpu")
    assert open_source(small).tower is None


def _edit_config(**changes):
    def edit(folder):
        config = json.loads((folder / "config.json").read_text())
        config["vision_config"] |= changes
        (folder / "config.json").write_text(json.dumps(config))

    return edit


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "has no preprocessor_config.json"),
        (_edit_config(hidden_act="quick_gelu"), "hidden_act is 'quick_gelu'"),
        (_edit_config(depth=4), "lacks visual.blocks.3"),
        (_edit_config(deepstack_visual_indexes=[0]), "which the model would not use"),
        (_edit_config(intermediate_size=64), "ffn_up.bias is f32[80]"),
        (_edit_config(patch_size=8), "patch_embd.weight is f32[48, 3, 4, 4]"),
        (_edit_config(num_heads=0), "heads is 0"),
    ],
)
def test_a_tower_that_cannot_be_read_leaves_the_text_model_and_says_why(toys, tmp_path, caplog, damage, said):
    damage(shutil.copytree(toys("qwen3_vl")[0], tmp_path, dirs_exist_ok=True))
    assert open_source(tmp_path).tower is None
    assert "will read no pictures" in caplog.text and said in caplog.text


_ODD = [0, -1, 1, 3, 2**31, 1e300, -0.5, "", "x", True, None, [], [0], [-1, 2], [1] * 5, {}, {"a": 1}]


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma3", "gemma4", "gemma4_unified", "mistral3"])
def test_odd_settings_of_a_tower_never_crash(toys, tmp_path, name):
    folder, rng = shutil.copytree(toys(name)[0], tmp_path / "toy"), random.Random(0)
    source, text = Source(folder), open_source(folder).config
    clean = {file: (folder / file).read_text() for file in ("config.json", "preprocessor_config.json")}
    for _ in range(150):
        config, processor = files = [json.loads(each) for each in clean.values()]
        table = rng.choice([config, config["vision_config"], config["vision_config"], processor])
        table[rng.choice(sorted(table.keys() - {"model_type"}))] = rng.choice(_ODD)
        for file, values in zip(clean, files, strict=True):
            (folder / file).write_text(json.dumps(values))
        if tower := take_tower(Source(folder), text, source.tensors()):
            assert {key: each.type.shape for key, each in tower.tensors.items()} == tower.config.shapes


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma4 small", "gemma4_unified", "mistral3"])
def test_a_damaged_mmproj_is_read_or_refused(converted, tmp_path, name):
    model, file, rng = converted[name], tmp_path / "mmproj.gguf", random.Random(0)
    data, text, refused = model.with_name("mmproj-toy-F32.gguf").read_bytes(), open_source(model).config, 0
    for _ in range(100):
        damaged = bytearray(data)
        damaged[rng.randrange(data.index(b"clip."), 2000)] = rng.choice([0, 1, 3, 0x7F, 0xFF])
        file.write_bytes(damaged)
        try:
            mmproj.read(file, model, text, "f32")
        except SourceError:
            refused += 1
    assert refused
