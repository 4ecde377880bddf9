"""The tokens of a text that is to be embedded, and of a query and a document that are to be scored."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers

from ..bundle.pooling import Pooling
from ..errors import RequestError, TankError
from ..text.tokenization.spelling import check_text
from ..text.tokenization.tokenizer import Tokenizer

#: Qwen3-Reranker was trained on this prompt. Its first releases have no template for it.
_QWEN_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: "
    "{{ messages[0].content if messages | length > 2 else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n\n"
)


class Pair(NamedTuple):
    ids: list[int]
    #: The tokens from here on are of the second segment.
    second: int


def prompt_of(pooling: Pooling, name: str | None) -> str:
    name = pooling.default_prompt_name if name is None else name
    if name not in (None, *pooling.prompts):
        raise RequestError(
            f"The model has no prompt {name!r}. It has {', '.join(pooling.prompts) or 'none'}."
        )
    return pooling.prompts[name] if name else ""


def encode_text(
    tokenizer: Tokenizer, pooling: Pooling, text: str, prompt_name: str | None = None, cut: int | None = None
) -> list[int]:
    """The ids to embed, after a prompt. If they are `cut` to a length, the special tokens stay."""
    encoding, backend = _encode(tokenizer, pooling, text, prompt_of(pooling, prompt_name)), tokenizer.backend
    if cut is not None:
        room = max(cut - backend.num_special_tokens_to_add(False), 0)
        encoding.truncate(room, direction=pooling.truncation_side)
    return list(backend.post_process(encoding).ids)


def checked_texts(query: Any, documents: Any) -> list[str]:
    if isinstance(documents, str) or not isinstance(documents, Sequence):
        raise RequestError(f"documents must be a list of texts, not {type(documents).__name__}.")
    for text in (query, *documents):
        check_text(text)
    return list(documents)


class Pairs:
    """Turns a query and a document into one input of at most `longest` tokens.

    An encoder reads them between its special tokens, and a language model in the prompt of its template.
    """

    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, longest: int, is_encoder: bool) -> None:
        self._tokenizer, self._pooling = tokenizer, pooling
        self.longest = min(longest, pooling.max_seq_len or longest)
        self._template = None if is_encoder else self._pair_template()

    def encode(
        self, query: str, document: str, instruction: str | None = None, cut: int | None = None
    ) -> Pair:
        """What does not fit in `cut` tokens is taken off the longer text."""
        longest = min(cut or self.longest, self.longest)
        instruction = prompt_of(self._pooling, None) if instruction is None else instruction
        if self._template is None:
            return self._joined(query, document, instruction, longest)
        texts = [self.shortened(text, longest) for text in (query, document)]
        while (excess := len(ids := self._templated(texts, instruction)) - longest) > 0:
            if not any(texts):
                raise RequestError(
                    f"The reranker's own prompt has {len(ids)} tokens, and only {longest} fit."
                )
            counts = [len(self._tokenizer.encode(text)) for text in texts]
            kept = _shared(counts, max(sum(counts) - excess, 0))
            cuts = [self.shortened(text, count) for text, count in zip(texts, kept, strict=True)]
            texts = cuts if cuts != texts else [text[:-1] for text in texts]
        return Pair(ids, len(ids))

    def shortened(self, text: str, tokens: int) -> str:
        """Returns the start of `text` that has so many tokens."""
        check_text(text)
        encoding = self._tokenizer.backend.encode(text, add_special_tokens=False)
        return text if len(encoding) <= tokens else text[: encoding.offsets[tokens][0]]

    def _joined(self, query: str, document: str, prompt: str, longest: int) -> Pair:
        backend, pooling = self._tokenizer.backend, self._pooling
        parts = [
            _encode(self._tokenizer, pooling, query, prompt),
            _encode(self._tokenizer, pooling, document),
        ]
        if (room := longest - backend.num_special_tokens_to_add(True)) < 0:
            raise RequestError(f"A pair's special tokens alone are more than {longest}.")
        for part, count in zip(parts, _shared(list(map(len, parts)), room), strict=True):
            # An encoding keeps what its last cut took off, and the two would be joined piece by piece.
            for length in (count + 1, count):
                part.truncate(length, direction=pooling.truncation_side)
        joined = backend.post_process(parts[0], parts[1])
        segments = [*joined.type_ids, 1]
        return Pair(joined.ids, segments.index(1))

    def _templated(self, texts: list[str], instruction: str) -> list[int]:
        assert self._template
        system = [{"role": "system", "content": instruction}] if instruction else []
        pair = [{"role": "query", "content": texts[0]}, {"role": "document", "content": texts[1]}]
        return self._template.encode([*system, *pair])

    def _pair_template(self) -> Any:
        from ..text.tokenization.template import ChatTemplate

        tokenizer = self._tokenizer
        with contextlib.suppress(TankError):
            pair = [{"role": "query", "content": "7319"}, {"role": "document", "content": "9137"}]
            # A template for chats may write any role as it is.
            if '"document"' in tokenizer.templates.get("default", "").replace("'", '"'):
                text = tokenizer.template.render(pair)
                if all(each["content"] in text for each in pair):
                    return tokenizer.template
        if "<|im_start|>" not in tokenizer.special.ids:
            raise RequestError("The reranker's chat template does not write the roles query and document.")
        return ChatTemplate(tokenizer.backend, {}, {"default": _QWEN_TEMPLATE}, tokenizer.special.pattern)


def _encode(tokenizer: Tokenizer, pooling: Pooling, text: str, prompt: str = "") -> tokenizers.Encoding:
    check_text(text)
    text = prompt + text
    batch = [text.lower() if pooling.lowercase else text]
    return tokenizer.backend.encode_batch_fast(batch, add_special_tokens=False)[0]


def _shared(counts: list[int], room: int) -> list[int]:
    """Divides `room` tokens between two texts, as transformers' "longest_first" does."""
    shorter = min(*counts, room // 2)
    kept = [shorter, min(max(counts), room - shorter)]
    return kept if counts[0] <= counts[1] else kept[::-1]
