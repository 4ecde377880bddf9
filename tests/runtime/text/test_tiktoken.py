"""Kimi's vocabulary, against the tiktoken package with the pattern in Kimi's own code."""

import base64
import json
import random
from pydoc_data.topics import topics

import pytest
import tiktoken
from tiktoken._educational import bpe_train

import tank_export
from support.family_toys import write_family
from tank_runtime import load_tokenizer
from tank_runtime.errors import SourceError

_UPPER, _LOWER = (
    rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ("*+", "+*")
)
PATTERN = "|".join(
    [r"[\p{Han}]+", *_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
)
SAMPLE = topics["assignment"][:1500] + " 你好abc世界 HTTPServer's 12345 ?!\n/x   \n\n naïve かな aaaaaaa" * 8
ADDED = {0: ("[BOS]", True), 1: ("[EOS]", True), 2: ("<|im_end|>", True), 11: ("<|tool_call_begin|>", False)}


@pytest.fixture(scope="module")
def ranks():
    return bpe_train(SAMPLE, 400, r" ?\S+|\s+", visualise=None)


@pytest.fixture
def folder(ranks, tmp_path):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {len(ranks) + i: {"content": text, "special": special} for i, (text, special) in ADDED.items()}
    settings = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "tokenization_kimi.py").write_text("raise AssertionError('A checkpoint was run.')")
    return tmp_path


def assert_encodes_as_tiktoken(tokenizer, ranks):
    special = {text: len(ranks) + i for i, (text, _) in ADDED.items()} | {"<|reserved_token_655|>": 655}
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    rng, pieces = random.Random(0), [*SAMPLE.split(" "), *special, " ", "\n", "aa"]
    for text in [SAMPLE, *("".join(rng.choices(pieces, k=12)) for _ in range(300))]:
        tokens = tokenizer.backend.encode(text).ids
        assert tokens == theirs.encode(text, allowed_special="all"), text
        assert tokenizer.backend.decode(tokens, skip_special_tokens=False) == text


def test_the_ids_are_those_of_tiktoken(folder, ranks):
    tokenizer = load_tokenizer(folder)
    assert_encodes_as_tiktoken(tokenizer, ranks)
    assert "<|im_end|>" in tokenizer.special.ids and "<|tool_call_begin|>" not in tokenizer.special.ids


def test_a_checkpoint_carries_its_vocabulary_into_gguf(folder, ranks, tmp_path_factory):
    write_family(toy := tmp_path_factory.mktemp("toy"), "llama", vocab_size=672, num_hidden_layers=1)
    for name in ("config.json", "model.safetensors"):
        (toy / name).rename(folder / name)
    assert_encodes_as_tiktoken(load_tokenizer(tank_export.convert(folder, toy / "toy.gguf")), ranks)


def test_another_makers_code_is_refused(folder):
    settings = folder / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("tokenization_kimi", "tokenization_other"))
    with pytest.raises(SourceError, match="how to split a text"):
        load_tokenizer(folder)


def test_a_damaged_file_is_refused_or_read(folder):
    rng, path, refused = random.Random(0), folder / "tiktoken.model", 0
    whole = path.read_text()
    for _ in range(40):
        at = rng.randrange(len(whole))
        path.write_text(
            whole[:at]
            + rng.choice(["", " ", "\n", "é", "-", "9" * 30])
            + whole[at + rng.choice([1, 9, 9999]) :]
        )
        try:
            load_tokenizer(folder)
        except SourceError as error:
            refused += "tiktoken.model is damaged" in str(error)
    assert refused > 25
