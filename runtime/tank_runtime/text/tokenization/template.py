"""Chat templates, rendered in a sandbox. Only the template can write a special token."""

from __future__ import annotations

import functools
import json
import re
import secrets
from collections.abc import Hashable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...errors import RequestError, SourceError
from .chunks import ChunkCache
from .spelling import check_text

#: Content that has this very object among its parts goes to the template as it is.
PICTURE = {"type": "image"}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Given(list[Any]):
    """A list from the caller."""


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """A template may use a list of its own as a queue, as llama.cpp's templates for Kimi do."""
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(
            obj, attr, value
        )


def _refuse(message: str) -> NoReturn:
    raise RequestError(f"The chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise SourceError(f"The chat template is not valid Jinja: line {error.lineno}: {error}") from None


class ChatTemplate:
    """Turns messages into token ids.

    Special-token text in a message is swapped for a placeholder while the template renders. What is then
    special came from the template, and gets an alias that nobody can guess. A copy of the tokenizer that
    knows only the aliases encodes the result, so spaces around special tokens are treated as usual.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        roles: dict[str, str],
        templates: dict[str, str],
        special: re.Pattern[str],
    ) -> None:
        if "default" not in templates:
            raise SourceError("This model has no chat template. Give it a plain prompt, or use a chat model.")
        self._backend, self._roles, self._templates, self._pattern = backend, roles, templates, special
        added = backend.get_added_tokens_decoder()
        self._special = {token.content: (id_, token) for id_, token in added.items() if token.special}
        # Digits survive a template's `lower`, `trim` and `tojson`.
        self._mark = f"{secrets.randbits(96):029d}"
        self._chunks = ChunkCache(backend, special, self._tokenize)

    def encode(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        return self.tokenize(self.render(messages, **variables))

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """Returns the prompt, with placeholders for the special-token text in the messages."""
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("messages must be a list with at least one message.")
        variables["messages"] = [_flatten(message, self._needs_parts) for message in messages]
        return self._render(self._hide(variables))

    def readable(self, text: str) -> str:
        """Returns `text` with its placeholders replaced by what they stand for."""
        if self._mark not in text:
            return text
        hidden = {id_: content for content, (id_, _) in self._special.items()}
        return re.sub(rf"{self._mark}(\d{{10}})", lambda match: hidden.get(int(match[1]), ""), text)

    def tokenize(self, text: str, owner: Hashable | None = None) -> list[int]:
        """Returns the ids of what `render` gave. With an `owner`, it reuses the work on earlier turns."""
        check_text(text)
        return self._tokenize(text) if owner is None else self._chunks.encode(text, owner)

    def _tokenize(self, text: str) -> list[int]:
        if self._mark not in text:
            return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        text = self.readable(self._pattern.sub(lambda match: self._alias(match[0]), text))
        aliased, original = self._aliased
        (encoding,) = aliased.encode_batch_fast([text], add_special_tokens=False)
        return [original.get(token, token) for token in encoding.ids]

    def _render(self, variables: dict[str, Any]) -> str:
        name = (
            "tool_use" if variables.get("tools") is not None and "tool_use" in self._templates else "default"
        )
        template = _compile(self._templates[name])
        try:
            return template.render({"tools": None, "documents": None} | self._roles | variables)
        except RequestError:
            raise
        except jinja2.exceptions.SecurityError as error:
            raise SourceError(f"The chat template does something that is not allowed: {error}") from None
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError(f"The chat template cannot render these messages: {error}") from None

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """SmolVLM2's template walks through a message's parts, and so silently leaves out a plain text."""

        def shows(content: Any) -> bool:
            try:
                return self._mark in self._render({"messages": [{"role": "user", "content": content}]})
            except RequestError:
                return False

        return not shows(self._mark) and shows([{"type": "text", "text": self._mark}])

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            text = self._pattern.sub(lambda match: f"{self._mark}{self._special[match[0]][0]:010d}", value)
            # A template may put brackets around a key. A placeholder for nothing keeps them off it.
            gap = (
                "" if text.isidentifier() or not self._pattern.search(f"<{text}>") else self._mark + "9" * 10
            )
            return gap + text + gap
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return _Given(map(self._hide, value)) if isinstance(value, list | tuple) else value

    def _alias(self, content: str) -> str:
        return f"<{self._mark}:{self._special[content][0]}>"

    @functools.cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """A tokenizer that reads special tokens as text, and the special token behind each of its aliases."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(text), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
                for text, (_, token) in self._special.items()
            ]
        )
        original = {backend.token_to_id(self._alias(text)): id_ for text, (id_, _) in self._special.items()}
        return backend, original


def _flatten(message: Any, as_parts: bool) -> Mapping[str, Any]:
    """Joins the parts of a message's content, so that no special token can be put together from two."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError('Each message must be like {"role": "user", "content": "Hello"}.')
    content = message.get("content")
    if content is None or (isinstance(content, list) and any(part is PICTURE for part in content)):
        return message
    if isinstance(content, str):
        content = [{"text": content}]
    if not isinstance(content, list | tuple) or not all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        raise RequestError("A message's content must be text, or a list of text parts.")
    text = "".join(part["text"] for part in content)
    return {**message, "content": [{"type": "text", "text": text}] if as_parts else text}
