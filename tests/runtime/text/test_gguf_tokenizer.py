"""Tokenizers in GGUF files, against the ids that llama.cpp gives."""

import json
import random
import unicodedata
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import transformers
from huggingface_hub import hf_hub_download
from packaging.version import Version
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from support import ROOT
from support.gguf_vocabularies import llama_encoder, write
from tank_export.building.gguf_vocabulary import add_tokenizer
from tank_runtime import load_tokenizer
from tank_runtime.errors import OptionError, SourceError
from tank_runtime.files.gguf_header import read_metadata
from tank_runtime.text.tokenization.gguf import assets_from_gguf
from tank_runtime.text.tokenization.gguf.splitting import SPLITTINGS

# llama_cpp's logger fails on the half characters in llama.cpp's summary of a vocabulary.
pytestmark = pytest.mark.filterwarnings("ignore:Exception ignored on calling ctypes callback")
SAMPLES = ROOT.parent / "shared" / "tokenizers"
WORDS = (
    "Hello world HTTPServer camelCase it's I'LL we'Re 'd x 1 23 456 7890123 3.14 ² ٣ café Führer "
    "привет नमस्ते 你好 こんにちは カナ 한글 ไทย 🦙 … 。 \uff0c \uff01 “ € "
    ". , ! ? ( ) / // ` ~ $ + = _ - | ^ < ' \""
)
PIECES = [
    *WORDS.split(),
    *(" ", " ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", " \n", "\u00a0", "\u3000", "e\u0301"),
]
_random = random.Random(0)
TEXTS = ["", *PIECES, *("".join(_random.choices(PIECES, k=_random.randint(2, 8))) for _ in range(400))]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m['content'] }}{{ eos_token }}{% endfor %}"


def train(pre_tokenizer, size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer


def assets_of(tokenizer):
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}).encode(),
        "chat_template.jinja": TEMPLATE.encode(),
    }


def convert(folder, assets, size, stops=(2,)):
    return write(folder / "out.gguf", lambda writer: add_tokenizer(writer, assets, size, stops))


def sample(name):
    path = SAMPLES / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("needs ../shared")
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().splitlines()
    return path, [(text, list(map(int, line.split()))) for text, line in zip(texts, lines, strict=True)]


@pytest.fixture(scope="module")
def with_pre():
    """Writes a vocabulary whose merges cross every kind of boundary, so that any wrong cut shows."""
    model = json.loads(train(pre_tokenizers.ByteLevel(False, use_regex=False), 3000).to_str())["model"]
    # No merge leads to "xq": only a tokenizer that looks whole words up finds it.
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "xq"]

    def fill(writer, name):
        writer.add_tokenizer_model("gpt2")
        if name:
            writer.add_tokenizer_pre(name)
        writer.add_token_list(tokens)
        writer.add_token_types([3] * 3 + [1] * (len(tokens) - 3))
        writer.add_token_merges([" ".join(merge) for merge in model["merges"]])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)

    return lambda folder, name: write(folder / "vocabulary.gguf", lambda writer: fill(writer, name))


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "starcoder", "deepseek-coder"])
def test_published_vocabularies_give_the_recorded_ids(name):
    path, cases = sample(name)
    tokenizer, prefix = load_tokenizer(path), " " if name == "llama-spm" else ""
    for text, ids in cases:
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == text
        assert b"".join(map(tokenizer.piece, ids)).decode().removeprefix(prefix) == text


def without_older_faults(name, texts):
    """CI's build of llama.cpp is older than these fixes, which llama-cpp-python 0.3.38 has."""
    if name in ("glm5", "minicpm5", "mellum2", "pixtral"):  # It takes "pixtral" to mean Llama 3.
        pytest.skip("This llama.cpp is older than that pre-tokenizer.")
    if name == "glm4":  # It does not look whole words up.
        return [text for text in texts if text != "xq"]
    if SPLITTINGS[name] in (
        SPLITTINGS["tekken"],
        SPLITTINGS["gpt-4o"],
    ):  # It ends a word at a combining mark.
        return ["".join(c for c in text if unicodedata.category(c)[0] != "M") for text in texts]
    if SPLITTINGS[name] == SPLITTINGS["deepseek-v3"]:  # It does not count the tilde as a symbol.
        return [text.replace("~", "^") for text in texts]
    return texts


# llama.cpp departs from Kimi's pattern at capitals and marks, so test_tiktoken.py holds that one to tiktoken.
@pytest.mark.parametrize("name", [name for name in SPLITTINGS if name != "kimi-k2"])
def test_each_pre_tokenizer_gives_the_ids_of_llama_cpp(name, with_pre, tmp_path):
    # llama.cpp compiles its patterns for each text, so a pattern's other names get few, long texts.
    first = next(other for other, splitting in SPLITTINGS.items() if splitting == SPLITTINGS[name])
    texts = [*(TEXTS if name == first else []), "".join(TEXTS), "xq", "a </s> b"]
    if name in ("deepseek-coder", "deepseek-llm"):  # The next test has this difference.
        texts = [text.replace("\u3000", "\u00a0") for text in texts]
    if SPLITTINGS[name].composes:  # llama.cpp leaves that step out.
        texts = [unicodedata.normalize("NFC", text) for text in texts]
    if Version(pytest.importorskip("llama_cpp").__version__) < Version("0.3.38"):
        texts = without_older_faults(name, texts)
    tokenizer = load_tokenizer(path := with_pre(tmp_path, name))
    with llama_encoder(path) as encode:
        assert [text for text in texts if tokenizer.encode(text, True) != encode(text, True)] == []


def test_deepseek_counts_the_ideographic_space_as_chinese():
    """Its pattern's range holds U+3000. llama.cpp turns that into ASCII whitespace before it matches."""
    words = SPLITTINGS["deepseek-coder"].pre_tokenizer().pre_tokenize_str("\u3000Hello")
    assert [span for _, span in words] == [(0, 1), (1, 6)]


def test_each_pre_tokenizer_is_recognised_when_written(tmp_path):
    tokenizer = train(pre_tokenizers.ByteLevel(False), 270)
    for splitting in dict.fromkeys(SPLITTINGS.values()):
        tokenizer.pre_tokenizer = splitting.pre_tokenizer()
        tokenizer.model.ignore_merges = splitting.whole_words
        tokenizer.normalizer = normalizers.NFC() if splitting.composes else normalizers.Sequence([])
        found = SPLITTINGS[read_metadata(convert(tmp_path, assets_of(tokenizer), 270))["tokenizer.ggml.pre"]]
        assert replace(found, add_bos=False) == replace(splitting, add_bos=False)


@pytest.mark.parametrize("name, cls", [("qwen2", "Qwen2Tokenizer"), ("qwen35", "Qwen3_5Tokenizer")])
def test_qwen_composes_accents_as_its_own_tokenizer_does(name, cls, with_pre, tmp_path):
    tokenizer = load_tokenizer(with_pre(tmp_path, name))
    model = json.loads(tokenizer.backend.to_str())["model"]
    theirs = getattr(transformers, cls)(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    assert tokenizer.encode("cafe\u0301") == tokenizer.encode("caf\u00e9")
    assert [tokenizer.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]


def test_an_unknown_or_missing_pre_tokenizer_is_an_error(with_pre, tmp_path):
    with pytest.raises(SourceError, match=r"pre is missing.*gguf-new-metadata"):
        load_tokenizer(with_pre(tmp_path, None))
    with pytest.raises(SourceError, match="unknown pre-tokenizer 'newer'"):
        load_tokenizer(with_pre(tmp_path, "newer"))


def test_sentencepiece_gives_the_ids_of_llama_cpp():
    path, _ = sample("llama-spm")
    tokenizer = load_tokenizer(path)
    with llama_encoder(path) as encode:
        texts = [*TEXTS, "a</s>b", "a </s> b", *("a" + " " * count + "b" for count in range(70))]
        assert [text for text in texts if tokenizer.encode(text, True) != encode(text, True)] == []


def test_gemma_4s_merges_of_plain_text(tmp_path):
    original = Tokenizer(models.BPE())
    original.normalizer = normalizers.Replace(" ", "\u2581")
    specials = ["<pad>", "<eos>", "<bos>", "<turn|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=specials, limit_alphabet=60, show_progress=False
    )
    original.train_from_iterator([part for text in TEXTS for part in text.split("\n")], trainer)
    model = json.loads(original.to_str())["model"]
    original.model = models.BPE(model["vocab"], list(map(tuple, model["merges"])), byte_fallback=True)

    def fill(writer):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
        writer.add_token_types([3] * 4 + [6] * 256 + [1] * (len(model["vocab"]) - 260))
        writer.add_token_merges([" ".join(merge) for merge in model["merges"]])
        writer.add_bos_token_id(2)
        writer.add_add_bos_token(False)

    tokenizer = load_tokenizer(path := write(tmp_path / "vocabulary.gguf", fill))
    texts = [*TEXTS, "a <turn|> b"]
    ids = [tokenizer.encode(text, True) for text in texts]
    assert ids == [[2, *original.encode(text).ids] for text in texts]
    assert [tokenizer.decode(each[1:]) for each in ids] == texts
    with llama_encoder(path) as encode:
        assert [encode(text, True) for text in texts] == ids


def test_sentencepiece_survives_a_tokenizer_json(tmp_path):
    path, cases = sample("llama-spm")
    with llama_encoder(convert(tmp_path, assets_from_gguf(path), 32064)) as encode:
        for text, ids in cases:
            assert encode(text, True) == [1, *ids], text


@pytest.mark.parametrize("digits, name", [(False, "gpt-2"), (True, "smollm")])
def test_a_written_tokenizer_is_read_back(digits, name, tmp_path):
    steps = [pre_tokenizers.Digits(individual_digits=True)] * digits + [pre_tokenizers.ByteLevel(False)]
    original = train(pre_tokenizers.Sequence(steps), 500)
    original.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    path = convert(tmp_path, assets_of(original), 512, stops=(0, 2))
    fields = gguf.GGUFReader(path).fields
    assert fields["tokenizer.ggml.pre"].contents() == name
    assert len(fields["tokenizer.ggml.tokens"].contents()) == 512
    assert [fields[f"tokenizer.ggml.{key}_token_id"].contents() for key in ("eos", "eot")] == [2, 0]
    assets = assets_from_gguf(path)
    assert assets["chat_template.jinja"] == TEMPLATE.encode()
    for file, data in assets.items():
        (tmp_path / file).write_bytes(data)
    expected = [original.encode(text).ids for text in TEXTS]
    for tokenizer in (load_tokenizer(path), load_tokenizer(tmp_path)):
        assert [tokenizer.encode(text, True) for text in TEXTS] == expected
        assert (
            tokenizer.encode_chat([{"role": "user", "content": "Hello"}]) == original.encode("Hello</s>").ids
        )
    with llama_encoder(path) as encode:
        assert [encode(text, True) for text in TEXTS] == expected


def test_what_gguf_cannot_name_is_refused(tmp_path):
    odd = train(
        pre_tokenizers.Sequence([pre_tokenizers.Split("l", "isolated"), pre_tokenizers.ByteLevel(False)]), 300
    )
    with pytest.raises(OptionError, match="no name in GGUF"):
        convert(tmp_path, assets_of(odd), 300)
    lower = train(pre_tokenizers.ByteLevel(False), 300)
    lower.normalizer = normalizers.Lowercase()
    with pytest.raises(OptionError, match="other ids"):
        convert(tmp_path, assets_of(lower), 300)


def test_a_file_may_have_no_tokenizer(tmp_path):
    path = convert(tmp_path, {}, 300)
    assert assets_from_gguf(path) == {}
    with pytest.raises(SourceError, match="has no tokenizer"):
        load_tokenizer(path)


def test_smollm2_keeps_its_ids_in_llama_cpp(tmp_path):
    names = ("tokenizer.json", "tokenizer_config.json")
    try:
        files = {name: hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in names}
    except OSError:
        pytest.skip("SmolLM2 cannot be downloaded.")
    original = Tokenizer.from_file(files["tokenizer.json"])
    path = convert(tmp_path, {name: Path(file).read_bytes() for name, file in files.items()}, 49152)
    assert read_metadata(path)["tokenizer.ggml.pre"] == "smollm"
    tokenizer, expected = load_tokenizer(path), [original.encode(text).ids for text in TEXTS]
    assert [tokenizer.encode(text, True) for text in TEXTS] == expected
    assert "<|im_start|>user\nHi" in tokenizer.decode(
        tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
    )
    with llama_encoder(path) as encode:
        assert [encode(text, True) for text in TEXTS] == expected
