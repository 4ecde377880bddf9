"""`tank`, with a model that is steered through the task of `clients.py`.

    python -m benchmarks.agents.scripted SYNTAX NOTE LOG serve BUNDLE ...

All of the server runs as usual, the model and its cache too. Only the mask is narrowed, to the script's next
token. The request fails if tank's own grammar rules that token out. Each turn of the task adds a line to LOG.
"""

from __future__ import annotations

import dataclasses
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tank_runtime
from benchmarks.agents.syntaxes import SYNTAXES, Syntax
from tank_runtime import cli
from tank_runtime.engine import Engine, Generation, Request
from tank_runtime.engine.request import Grammar
from tank_runtime.errors import RequestError

Call = tuple[str, dict[str, Any]]


def _calls(prompt: str, note: str, colour: str) -> list[Call]:
    """The calls that read and edit the note. Their arguments are not in the order of the schemas."""
    if "exec_command" in prompt:
        commands = [f"cat {note}", f"sed -i s/{colour}/blue/ {note}"]
        return [("exec_command", {"yield_time_ms": 20000, "cmd": command}) for command in commands]
    if "oldString" in prompt:
        edit = {"newString": "blue", "oldString": colour, "filePath": note}
        return [("read", {"limit": 50, "filePath": note}), ("edit", edit)]
    if "old_string" in prompt:
        edit = {"new_string": "blue", "old_string": colour, "file_path": note}
        return [("Read", {"limit": 50, "file_path": note}), ("Edit", edit)]
    if "edit_file" in prompt:
        return [
            ("read_file", {"path": note}),
            ("edit_file", {"after": "blue", "before": colour, "path": note}),
        ]
    return []


def _reply(syntax: Syntax, prompt: str, note: str) -> str | None:
    """The script knows the colour only from the prompt. It returns None for a request beside the task."""
    found = re.search(r"The colour is (\w+)", prompt)
    colour, step = found[1] if found else "unknown", prompt.count(syntax.result)
    if not (calls := _calls(prompt, note, colour)):
        return None
    if step < len(calls):
        return syntax.call(f"Step {step + 1} needs a tool.", *calls[step])
    return syntax.answer("That is all.", f"It was {colour}.")


class _Script:
    """A grammar, and a place in it, that allows only `tokens`."""

    def __init__(
        self, tokens: list[int], grammar: Grammar | None, mask_bytes: int, at_end: Callable[[], None]
    ) -> None:
        self._tokens, self._grammar, self._mask_bytes, self._at_end = tokens, grammar, mask_bytes, at_end

    def start(self) -> _Script:
        self._matcher = self._grammar.start() if self._grammar else None
        return self

    @property
    def mask(self) -> bytes:
        allowed = self._matcher.mask if self._matcher else b"\xff" * self._mask_bytes
        only_next = int.from_bytes(allowed, "little") & 1 << self._tokens[0]
        return only_next.to_bytes(self._mask_bytes, "little") if only_next else allowed

    def accept(self, token: int) -> None:
        if token != self._tokens.pop(0):
            raise RequestError(
                f"The grammar ruled out the script, {len(self._tokens)} tokens before its end."
            )
        if self._matcher:
            self._matcher.accept(token)
        if len(self._tokens) == 1:
            self._at_end()

    def wait(self, seconds: float) -> None:
        if self._matcher:
            self._matcher.wait(seconds)


def main() -> None:
    name, note, log, *command = sys.argv[1:]
    syntax, tokenizer, prepare = (
        SYNTAXES[name],
        tank_runtime.load_tokenizer(command[1]),
        Engine.prepare_choices,
    )
    mask_bytes = 4 * -(-tokenizer.backend.get_vocab_size() // 32)

    def prepare_scripted(engine: Engine, request: Request, seeds: list[int | None]) -> list[Generation]:
        reply = _reply(syntax, tokenizer.decode(request.prompt), note)
        # Some templates open the thought, and others leave that to the model.
        markup = request.markup
        opening = f"{markup.tags.opening}\n" if markup and markup.tags and not markup.thinking else ""
        tokens = tokenizer.encode(opening + (reply or syntax.answer("No tools.", "A note")))

        def record() -> None:
            if reply:
                turn = {"tokens": len(request.prompt) + len(tokens), "cached": generations[0].cached_tokens}
                with Path(log).open("a") as file:
                    print(json.dumps(turn), file=file)

        script = _Script(tokens.copy(), request.grammar, mask_bytes, record)
        generations = prepare(engine, dataclasses.replace(request, grammar=script), seeds)
        return generations

    Engine.prepare_choices = prepare_scripted
    sys.exit(cli.main(command))


if __name__ == "__main__":
    main()
