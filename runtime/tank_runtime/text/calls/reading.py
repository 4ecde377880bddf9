"""Tool calls, read back from a reply."""

from __future__ import annotations

from collections.abc import Mapping

from ..messages import NAME_CHARACTERS
from ..reply.scanning import Part, Scanner, Wait
from .format import CallFormat, Types


class CallReader:
    """Splits a reply that follows `CallFormat.rule` into text and calls, as it arrives.

    The blanks between a text and a call belong to neither. With `only_whole`, a call is kept back until its
    arguments have ended.
    """

    def __init__(
        self, form: CallFormat, types: Mapping[str, Types], otherwise: str | None, only_whole: bool = False
    ) -> None:
        self._form, self._types, self._otherwise, self._only_whole = form, types, otherwise, only_whole
        self._scanner, self._in_arguments = Scanner(self._parse), False
        self._unsent: list[Part] = []
        #: Whether the text has calls, and none that was broken off.
        self.ends_in_call = False

    def read(self, text: str, reason: str | None) -> list[Part]:
        """`reason` is why the reply has ended, if it has. At "length", a call is given as far as it got."""
        parts, self._unsent = self._unsent + self._scanner.push(text, reason is not None), []
        if self._only_whole and self._in_arguments and reason != "length":
            last = max(at for at, (kind, _) in enumerate(parts) if kind == "call")
            parts, self._unsent = parts[:last], parts[last:]
        return parts

    def _parse(self, scan: Scanner) -> Wait[None]:
        form = self._form
        scan.rest = None if self._otherwise is None else "text"
        if self._otherwise == "" and form.tagged:
            yield from scan.pass_until(form.trigger, "text", trim=True)
        elif not (yield from scan.takes(form.trigger)):
            yield from scan.pass_all()
        scan.rest = None
        more = yield from scan.takes(form.after_trigger)
        while more:
            self.ends_in_call = False
            name = yield from scan.span(NAME_CHARACTERS)
            if name not in self._types or not (yield from scan.takes(form.middle)):
                return
            scan.emit("call", name)
            self._in_arguments = True
            yield from form.arguments.read(scan, self._types[name])
            self._in_arguments, self.ends_in_call = False, True
            more = yield from scan.takes(form.tail + form.separator + form.head)
