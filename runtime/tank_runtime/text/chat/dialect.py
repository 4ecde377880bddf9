"""How a model writes thoughts and calls, found by trying its chat template."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

from ...errors import TankError
from ..calls import FORMATS
from ..calls.format import EXAMPLE_ID, CallFormat
from ..calls.hermes import HERMES
from ..calls.kimi import call_id
from ..grammars.schemas import to_json
from ..reply.thoughts import find_tags
from ..tokenization.tokenizer import Tokenizer

_DESCRIPTION, _ARGUMENTS = "Probes the template.", {"x": 7319}


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tags = None if tokenizer.channels else find_tags(tokenizer.templates.get("default", ""))
        text = _probe(tokenizer)
        lists_tools = _DESCRIPTION in text
        #: It is None if the template writes calls in a syntax that tank does not know.
        self.form = next((form for form in FORMATS if _writes(form, text)), None)
        if self.form is None and lists_tools and "7319" not in text:
            # It writes no calls, but may tell the model how to.
            self.form = next((form for form in FORMATS if _names(form, text, tokenizer)), None)
        self.gets_tools = bool(
            (self.form and lists_tools) or "tool_use" in tokenizer.templates or tokenizer.channels
        )
        sample = (self.form or HERMES).spell(*[("f", {"a": "b"})] * 2)
        if self.tags:
            sample += "".join([self.tags.opening, self.tags.closing, *self.tags.answer])
        #: The special tokens in its calls and thoughts, with their text.
        self.tokens = {
            tokenizer.special.ids[each]: each for each in tokenizer.special.pattern.findall(sample)
        }


def _writes(form: CallFormat, text: str) -> bool:
    """The end of the call is not compared, as some templates put an id after the arguments."""
    call = form.spell(("probe", _ARGUMENTS)).removesuffix(form.tail + form.closing)
    # Some templates number the calls themselves.
    return call in text or (form.numbered and call.partition(EXAMPLE_ID)[0] in text)


def _names(form: CallFormat, text: str, tokenizer: Tokenizer) -> bool:
    cued = form.cue and form.cue in text and tokenizer.backend.token_to_id(form.trigger) is not None
    return form.tagged and bool(form.trigger in text or cued)


def _probe(tokenizer: Tokenizer) -> str:
    """Renders one call in several ways, since the template may refuse any of them, and joins the results."""
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "Any."}}}
    function = {"name": "probe", "description": _DESCRIPTION, "parameters": parameters}
    texts = []
    shapes = itertools.product((2, 3), ("", None), (_ARGUMENTS, to_json(_ARGUMENTS)), [EXAMPLE_ID])
    for count, content, arguments, id_ in (*shapes, (2, "", _ARGUMENTS, call_id("probe", EXAMPLE_ID))):
        call = {"id": id_, "type": "function", "function": {"name": "probe", "arguments": arguments}}
        messages: list[Any] = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": content, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "name": "probe", "content": "Done"},
        ]
        with contextlib.suppress(TankError):
            tools = [{"type": "function", "function": function}]
            texts.append(
                tokenizer.template.render(messages[:count], add_generation_prompt=False, tools=tools)
            )
    return "\n".join(texts)
