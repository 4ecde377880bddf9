"""Takes a reply's text through one family's grammar and readers, with no model."""

import json
from typing import NamedTuple

from support.syntaxes import EOS, follow, write_vocabulary
from tank_runtime.completions.choices import Parts, calls_of, text_of
from tank_runtime.engine import Generation, Request
from tank_runtime.text.chat.prompting import Prompter
from tank_runtime.text.detokenizer import Detokenizer
from tank_runtime.text.grammars.structures import structure_rule
from tank_runtime.text.messages import Chat, Structure, checked
from tank_runtime.text.tokenization.template import _compile

HI = [{"role": "user", "content": "Hi"}]


def tools_of(schemas, **more):
    functions = ({"name": name, "parameters": schema, **more} for name, schema in schemas.items())
    return [{"type": "function", "function": function} for function in functions]


class Said(NamedTuple):
    thought: str
    text: str
    calls: list


class Family:
    def __init__(self, folder, syntax, template=None, special=()):
        self.syntax, self.tokenizer = (
            syntax,
            write_vocabulary(folder, template or syntax.template(), [*syntax.special, *special]),
        )
        self.prompter = Prompter(self.tokenizer, self.tokenizer.backend.get_vocab_size(), [EOS])

    def spell(self, calls):
        calls = [{"name": name, "arguments": arguments} for name, arguments in calls]
        return _compile(self.syntax.head + self.syntax.calls).render(calls=calls) if calls else ""

    def prompt(self, **fields):
        return self.tokenizer.decode(
            self.tokenizer.template.tokenize(self.prompter.render(checked(fields, Chat))[0])
        )

    def reading(self, answer=None, **fields):
        chat, rule = (
            checked({"messages": HI} | fields, Chat),
            structure_rule(Structure(**answer)) if answer else "",
        )
        return self.prompter.reading(chat, *self.prompter.render(chat), rule, False)

    def tokens(self, reading, text):
        """The tokens of a reply with this text, or None if the grammar does not allow it."""
        if not reading.lark:
            return self.tokenizer.encode(text)
        matcher = self.prompter.grammars.compile(reading.lark, (), reading.budget)
        return follow(matcher, self.tokenizer, text, reading.markup.tokens)

    def said(self, text, **fields):
        """What a reply with this text comes to, or None if the grammar does not allow it."""
        reading = self.reading(**fields)
        tokens = self.tokens(reading, text)
        return None if tokens is None else self.read(reading, tokens)

    def read(self, reading, tokens):
        streamed, whole = (self._read(reading, tokens, stream) for stream in (True, False))
        assert streamed == whole
        return whole

    def _read(self, reading, tokens, stream):
        generation = Generation(
            Request([5]), [5], 2**20, [EOS], Detokenizer(self.tokenizer, [5], (), reading.markup)
        )
        reader, parts = Parts(generation, reading), []
        for token in tokens:
            generation.tokens.append(token)
            if stream:
                parts += reader.read(None)
        generation.finish_reason = "stop"
        parts += reader.read("stop")
        calls = [
            (each["function"]["name"], json.loads(each["function"]["arguments"])) for each in calls_of(parts)
        ]
        assert reader.reason("stop") == ("tool_calls" if calls else "stop")
        return Said(text_of(parts, "thought"), text_of(parts, "text"), calls)


def read_calls(reading, pieces):
    reader = reading.reader()
    parts = [part for piece in pieces for part in reader.read(piece, None)] + reader.read("", "stop")
    return text_of(parts, "text"), [tuple(call["function"].values()) for call in calls_of(parts)]
