"""Each family's pixels and tokens, against those of its own processor in transformers."""

import importlib
import json
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from huggingface_hub import snapshot_download

from support.picture_files import noise
from tank_runtime.bundle.tower import Tower
from tank_runtime.completions.options import as_chat
from tank_runtime.completions.pictures import CallersPictures
from tank_runtime.errors import RequestError, SourceError
from tank_runtime.media.processors import processor_for
from tank_runtime.text.chat.prompting import Prompter
from tank_runtime.text.tokenization.loading import load_tokenizer

_rng = random.Random(0)
SIZES = [(64, 64), (1, 1), (3, 200), (500, 3), (80, 48), (16, 32), (640, 480), (33, 31), (5000, 30)]
SIZES += [(_rng.randint(4, 300), _rng.randint(4, 300)) for _ in range(30)]
RAW = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}


def of_transformers(module, name):
    return getattr(importlib.import_module(f"transformers.models.{module}"), name)


def idefics3(settings, image, family="idefics3", name="Idefics3"):
    pixels = of_transformers(f"{family}.image_processing_pil_{family}", f"{name}ImageProcessorPil")(
        **settings
    )
    made = pixels([image], return_row_col_info=True, **RAW)
    own = SimpleNamespace(fake_image_token="<fake_token_around_image>", image_token="@", image_seq_len=4)
    own.global_image_tag = own.global_image_token = "<global-img>"
    processor = of_transformers(f"{family}.processing_{family}", f"{name}Processor")
    return np.moveaxis(made["pixel_values"][0], 1, -1), processor.replace_image_token(own, made, 0)


def smolvlm(settings, image):
    return idefics3(settings, image, "smolvlm", "SmolVLM")


def qwen3_vl(settings, image):
    pixels = transformers.Qwen2VLImageProcessorPil(**settings, patch_size=4, temporal_patch_size=1)
    made = pixels([image], **RAW)
    _, rows, columns = np.asarray(made["image_grid_thw"][0]) // 2
    squares = np.reshape(made["pixel_values"], (rows, columns, 2, 2, 3, 4, 4)).transpose(0, 2, 5, 1, 3, 6, 4)
    own = SimpleNamespace(image_processor=pixels, image_token="@")
    text = of_transformers("qwen3_vl.processing_qwen3_vl", "Qwen3VLProcessor").replace_image_token(
        own, made, 0
    )
    return [squares.reshape(8 * rows, 8 * columns, 3)], text


def gemma3(settings, image):
    made = transformers.Gemma3ImageProcessorPil(**settings)([image], **RAW)
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "@"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.ProcessorMixin, "__init__", lambda *_, **__: None)
        processor = transformers.Gemma3Processor(None, SimpleNamespace(boi_token_id=0, **tokens), None, 4)
    return np.moveaxis(made["pixel_values"], 1, -1), processor.replace_image_token(made, 0)


def gemma4(settings, image):
    made = transformers.Gemma4ImageProcessorPil(**settings, patch_size=4, pooling_kernel_size=2)(
        [image], **RAW
    )
    columns, rows = made["image_position_ids"][0].max(0) + 1
    patches = made["pixel_values"][0][: rows * columns].reshape(rows, columns, 4, 4, 3)
    own = SimpleNamespace(boi_token="<|image>", eoi_token="<image|>", image_token="@")
    text = of_transformers("gemma4.processing_gemma4", "Gemma4Processor").replace_image_token(own, made, 0)
    return [patches.swapaxes(1, 2).reshape(4 * rows, 4 * columns, 3)], text


def mistral3(settings, image):
    module = importlib.import_module("transformers.models.pixtral.image_processing_pil_pixtral")
    made = module.PixtralImageProcessorPil(**settings)([image], patch_size=8, **RAW)
    with pytest.MonkeyPatch.context() as patch:
        # The processor imports a function from the backend that needs torchvision. Pillow's has it too.
        patch.setitem(sys.modules, "transformers.models.pixtral.image_processing_pixtral", module)
        processor = of_transformers("pixtral.processing_pixtral", "PixtralProcessor")
    own = SimpleNamespace(patch_size=4, spatial_merge_size=2, image_token="@")
    own.image_break_token, own.image_end_token = "[IMG_BREAK]", "[IMG_END]"
    return np.moveaxis(made["pixel_values"], 1, -1), processor.replace_image_token(own, made, 0)


TILES = {"max_image_size": {"longest_edge": 16}}
CASES = [
    ("idefics3", idefics3, TILES | {"size": {"longest_edge": 64}}),
    ("idefics3", idefics3, TILES | {"size": {"longest_edge": 41}, "resample": 3}),
    ("idefics3", idefics3, TILES | {"size": {"longest_edge": 16}}),
    ("idefics3", idefics3, TILES | {"size": {"longest_edge": 64}, "do_image_splitting": False}),
    ("idefics3", smolvlm, TILES | {"size": {"longest_edge": 48}}),
    ("qwen3_vl", qwen3_vl, {"size": {"shortest_edge": 1024, "longest_edge": 20_000}}),
    (
        "qwen3_vl",
        qwen3_vl,
        {"min_pixels": 256, "max_pixels": 4096, "size": {"shortest_edge": 1, "longest_edge": 2}},
    ),
    ("gemma3", gemma3, {"size": {"height": 16, "width": 16}}),
    ("gemma4", gemma4, {}),
    ("gemma4", gemma4, {"max_soft_tokens": 70}),
    ("mistral3", mistral3, {"size": {"longest_edge": 200}}),
    ("mistral3", mistral3, {"size": {"height": 100, "width": 180}}),
]


def toy_processor(kind, settings):
    return processor_for(Tower(kind, 0, 4, 2, 16 if kind in ("idefics3", "gemma3") else 0, settings))


@pytest.mark.parametrize(("kind", "theirs", "settings"), CASES)
def test_pixels_and_tokens_are_the_processors_own(kind, theirs, settings):
    ours = toy_processor(kind, settings)
    for size in SIZES:
        image = noise(*size)
        tiles = ours.tiles(image)
        assert [tile.shape[1::-1] for tile in tiles] == ours.tile_sizes(ours.size_of(image))
        assert sum(ours.token_counts(size)) == ours.text(size, "@").count("@") > 0
        if kind == "mistral3" and max(size) > 100 * min(size):
            continue  # transformers rounds the shorter side down to nothing, and fails.
        wanted, text = theirs(settings, image)
        assert np.array_equal(tiles, wanted) and ours.text(size, "@") == text, size


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma3", {"do_pan_and_scan": True}),
        ("gemma3", {"size": {"height": 32, "width": 32}}),
        ("gemma4", {"max_soft_tokens": "280"}),
        ("idefics3", {"max_image_size": {"longest_edge": 32}}),
        ("mistral3", {"size": 1024}),
        ("mistral3", {"do_resize": False}),
        ("qwen3_vl", {"resample": 9}),
        ("qwen3_vl", {"max_pixels": 0}),
    ],
)
def test_a_setting_that_would_not_be_followed_is_refused(kind, settings):
    with pytest.raises(SourceError, match=next(iter(settings))):
        toy_processor(kind, settings)


def test_qwen_refuses_a_thin_line_as_its_processor_does():
    with pytest.raises(RequestError, match="200 times"):
        toy_processor("qwen3_vl", {}).size_of(noise(402, 2))


def test_smolvlms_prompt_is_its_processors():
    names = ["*token*.json", "*processor_config.json", "chat_template.json", "config.json"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=names))
    theirs = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    tower = Tower("idefics3", theirs.image_token_id, 16, 4, 512, settings)
    prompter = Prompter(load_tokenizer(folder), 49_280, [], tower)

    def picture(*size):
        return {"type": "image", "image": noise(*size)}

    messages = [
        {"role": "user", "content": [picture(300, 70), {"type": "text", "text": " or\n"}, picture(50, 333)]},
        {"role": "assistant", "content": [{"type": "text", "text": "Neither."}]},
        {"role": "user", "content": [{"type": "text", "text": "And this?"}, picture(90, 40)]},
    ]
    wanted = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, return_dict=True)
    given = CallersPictures(messages)
    text, _ = prompter.render(chat := as_chat(given.messages, {}))
    tokens, pictures = given.prompt(prompter.pictures, text, chat.pictures, 8192)
    assert tokens == list(wanted["input_ids"][0])
    assert [each.start for each in pictures] == list(np.flatnonzero(np.equal(tokens, tower.token_id))[::64])
    for ours, tile in zip(pictures, wanted["pixel_values"][0], strict=True):
        np.testing.assert_allclose(ours.pixels / 127.5 - 1, np.moveaxis(np.asarray(tile), 0, -1), atol=1e-6)
