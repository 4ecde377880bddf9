"""How byte-level BPE vocabularies split a text into words, by the names that GGUF files give them."""

from __future__ import annotations

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class Splitting:
    #: Each pattern in turn cuts its matches out of the pieces that the previous one left.
    patterns: tuple[str, ...]
    #: Whether a word that is in the vocabulary is one token, whatever the merges would make of it.
    whole_words: bool = False
    #: Whether a text starts with BOS, if the file does not say.
    add_bos: bool = False
    #: Whether the model's own tokenizer composes accents (NFC) first. GGUF has no key for that.
    composes: bool = False

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence(
            [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )


_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_HAN_AND_HANGUL = "[\u0800-\u9fa5\uac00-\ud7ff]+"
#: The scripts with upper and lower case that DeepSeek's first vocabulary knows: all but Georgian's lower.
_CASED = "[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u10d0-\u10ff\U0001d400-\U0001d7ff]]"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"


def _words(number: str, signs: str = _SIGNS + r"[\r\n]*", letter: str = r"\p{L}") -> str:
    return f"{_ENDING}|{_LEAD}{letter}+|{number}|{signs}|{_SPACES}"


def _words_by_case(number: str, ending: str = "", after_signs: str = r"[\r\n/]", han: bool = True) -> str:
    upper, lower = (case if han else rf"[{case}&&[^\p{{Han}}]]" for case in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}|{_SIGNS}{after_signs}*|{_SPACES}"


_BY_NAMES = {
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting((_words(_DIGITS),), True, True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_words(_DIGITS),)),
    "glm4 glm5": Splitting((_words(_DIGITS),), True),
    "qwen2 deepseek-r1-qwen": Splitting((_words(_DIGIT),), composes=True),
    "hunyuan stablelm2 megrez kormo solar-open grok-2": Splitting((_words(_DIGIT),)),
    "bailingmoe bailingmoe2 llada-moe f2llmv2": Splitting((_words(_DIGIT),)),
    "minicpm5": Splitting((_DIGITS, _words(r"\p{N}+")), True),
    "qwen35": Splitting((_words(_DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", r"[\p{L}\p{M}]"),), composes=True),
    "seed-coder": Splitting((_words(_DIGIT, _SIGNS),)),
    "gpt-2 phi-2 mpt olmo jais gigachat mellum a.x-4.0 exaone4 trillion granite-docling": Splitting((_GPT2,)),
    "roberta-bpe modern-bert jina-es jina-de jina-v2-es jina-v2-de jina-v2-code": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((_DIGIT, _GPT2)),
    "tekken pixtral": Splitting((_words_by_case(_DIGIT),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting((_words_by_case(_DIGITS, _ENDING + "?"),)),
    "kimi-k2": Splitting(
        (r"\p{Han}+|" + _words_by_case(_DIGITS, _ENDING + "?", r"[\r\n]", han=False),), True
    ),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, _DIGIT)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, _DIGIT)),
    "deepseek-llm": Splitting(
        (
            r"[\r\n]",
            rf"\s?{_CASED}+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _HAN_AND_HANGUL,
            r"\p{N}+",
        )
    ),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(
        (
            _DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
            + _SPACES,
        )
    ),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
#: The keys are the values of `tokenizer.ggml.pre`.
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
