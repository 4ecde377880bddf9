"""Each way in which transformers saves a tokenizer gives its ids and prompts, before and after a build."""

import json
import random
import shutil

import pytest
import transformers

import tank_export
import tank_runtime.text.tokenization.tokenizer
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.source import Source
from support.toys import CHAT_TEMPLATE, write_sentencepiece, write_tokenizer, write_toy
from tank_export.building.cache_key import entry_path
from tank_runtime import load_tokenizer
from tank_runtime.errors import SourceError
from tank_runtime.text.tokenization.loading import tokenizer_from_files

TEXT = "Hello <|a|> the<|b|>  <|c|> fox  <think>dog world</s><s> <image> <PAD>"
MESSAGES = [{"role": "user", "content": "Hello <think> world"}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Does <it>", "parameters": {}}}]
PLAIN = "{{ boi_token }}{{ pad_token }}<|a|> " + CHAT_TEMPLATE
WITH_TOOLS = "<|b|>{{ tools | tojson }}" + CHAT_TEMPLATE
FIRST = 320


def token(content, **flags):
    off = dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word", "special"], False)
    return {"content": content} | off | flags


LISTED = {
    FIRST: token("<|a|>", special=True),
    FIRST + 1: token("<|b|>", special=True, rstrip=True),
    FIRST + 2: token("<think>", lstrip=True),
}
#: What each adds to files of the folder.
EDITS = {
    "listed": {"tokenizer_config.json": {"added_tokens_decoder": LISTED, "eos_token": "<|a|>"}},
    "listed with other flags": {
        "tokenizer_config.json": {"added_tokens_decoder": {1: token("<s>", special=True, rstrip=True)}}
    },
    "listed after a gap": {"tokenizer_config.json": {"added_tokens_decoder": {FIRST + 5: token("<|a|>")}}},
    "listed, beside older files": {
        "tokenizer_config.json": {"added_tokens_decoder": LISTED},
        "special_tokens_map.json": {"bos_token": "</s>"},
        "added_tokens.json": {"<|c|>": FIRST + 3},
    },
    "older files": {
        "added_tokens.json": {"<|b|>": FIRST + 1, "<|a|>": FIRST, "<think>": FIRST + 2},
        "special_tokens_map.json": {"bos_token": token("<|a|>")},
        "tokenizer_config.json": {"additional_special_tokens": ["<|b|>"]},
    },
    "an older map": {"special_tokens_map.json": {"additional_special_tokens": ["<|b|>", "<|a|>"]}},
    "additional": {"tokenizer_config.json": {"additional_special_tokens": ["<|a|>", "fox"]}},
    "extra": {"tokenizer_config.json": {"extra_special_tokens": ["<|b|>", "<|a|>"], "pad_token": "<PAD>"}},
    "named": {"tokenizer_config.json": {"extra_special_tokens": {"boi_token": "<image>"}}},
    "named alone": {"tokenizer_config.json": {"boi_token": "<image>", "add_bos_token": False}},
    "objects": {"tokenizer_config.json": {"pad_token": token("<|c|>", lstrip=True, __type="AddedToken")}},
    "split": {"tokenizer_config.json": {"split_special_tokens": True}},
}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A model with rows to spare for added tokens."""
    folder = tmp_path_factory.mktemp("roomy")
    write_toy(folder, vocab_size=FIRST + 16)
    write_tokenizer(folder, FIRST)
    (folder / "chat_template.jinja").write_text(PLAIN)
    return folder


@pytest.fixture
def folder(roomy, tmp_path):
    return shutil.copytree(roomy, tmp_path / "model")


def edit(folder, name, changes):
    path = folder / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def assert_as_transformers(folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    built = open_source(tank_export.convert(folder, folder.parent / "model.irpa"))
    assert theirs.eos_token_id in built.config.eos_token_ids
    for ours in (load_tokenizer(folder), tokenizer_from_files(built.assets)):
        ids = ours.encode(TEXT, add_special_tokens=True)
        assert ids == theirs.encode(TEXT)
        for skip in (False, True):
            assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip)
        for tools in (None, TOOLS):
            expected = theirs.apply_chat_template(MESSAGES, tools=tools, add_generation_prompt=True)
            assert ours.encode_chat(MESSAGES, tools=tools) == expected["input_ids"]


@pytest.mark.parametrize("case", EDITS)
def test_tokens_that_tokenizer_json_lacks(folder, case):
    for name, changes in EDITS[case].items():
        edit(folder, name, changes)
    assert_as_transformers(folder)


@pytest.mark.parametrize("as_files", [True, False])
@pytest.mark.parametrize("templates", [PLAIN, {"default": PLAIN, "tool_use": WITH_TOOLS, "rag": "other"}])
def test_what_transformers_saves(folder, templates, as_files):
    theirs = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens={"boi_token": "<image>"})
    theirs.add_tokens(["<think>", transformers.AddedToken("<|c|>", lstrip=True)])
    theirs.add_special_tokens({"extra_special_tokens": ["<|a|>", "<|b|>"], "pad_token": "<PAD>"})
    theirs.chat_template = templates
    (folder / "chat_template.jinja").unlink()
    theirs.save_pretrained(folder, save_jinja_files=as_files)
    assert_as_transformers(folder)


def test_templates_by_name_in_one_object(folder):
    (folder / "chat_template.jinja").unlink()
    edit(folder, "tokenizer_config.json", {"chat_template": {"default": PLAIN, "tool_use": WITH_TOOLS}})
    assert_as_transformers(folder)


def test_a_new_template_is_a_new_entry_in_the_build_cache(folder):
    before = entry_path("model", Source(folder), {"target": "cpu"})
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(WITH_TOOLS)
    assert entry_path("model", Source(folder), {"target": "cpu"}) != before


def test_odd_settings_are_read_or_named(folder):
    generator, refused = random.Random(0), 0
    keys = ["added_tokens_decoder", "extra_special_tokens", "additional_special_tokens", "eos_token"]
    keys += ["x_token", "chat_template", "split_special_tokens", "legacy_added_tokens"]

    def value(depth):
        leaves = ["", "a", "<s>", "\ud800", -1, 3, 2**70, True, None, token("<|a|>"), token("")]
        kind = generator.randrange(3 if depth else 1)
        items = [value(depth - 1) for _ in range(generator.randrange(3) if kind else 0)]
        named = {generator.choice(["5", "-1", "content", "name", "b_token"]): item for item in items}
        return (generator.choice(leaves), items, named)[kind]

    for _ in range(400):
        key = generator.choice(keys)
        (folder / "tokenizer_config.json").write_text(json.dumps({key: value(2)}))
        try:
            assert load_tokenizer(folder).encode(TEXT)
        except SourceError as error:
            assert key in str(error)
            refused += 1
    assert 100 < refused < 350


@pytest.mark.parametrize("write", [write_tokenizer, write_sentencepiece])
def test_a_long_text_in_pieces_has_the_ids_of_the_whole(tmp_path, monkeypatch, write):
    write(tmp_path)
    tokenizer, generator = load_tokenizer(tmp_path), random.Random(0)
    monkeypatch.setattr(tank_runtime.text.tokenization.tokenizer, "_PIECE_CHARACTERS", 200)
    monkeypatch.setattr(tank_runtime.text.tokenization.tokenizer, "_OVERLAP", 16)
    words = ["Hello", " world", " the", "\n", "🦙", "東京", "</s>", " " * 300, "l" * 301, "é"]
    for count in (0, 1, *range(20, 400, 20)):
        text = "".join(generator.choices(words, k=count))
        assert list(tokenizer.encode_long(text)) == tokenizer.encode(text)


def test_a_long_text_is_never_tokenized_at_once(roomy):
    tokenizer, sizes = load_tokenizer(roomy), []
    backend = tokenizer.backend

    class Watched:
        def encode(self, text, **options):
            sizes.append(len(text))
            return backend.encode(text, **options)

    tokenizer.backend = Watched()
    assert sum(1 for _ in tokenizer.encode_long("The quick brown fox. " * 20_000)) > 80_000
    assert max(sizes) == 2**16
