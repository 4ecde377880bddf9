"""Reads tool calls back from a reply."""

from __future__ import annotations

from collections.abc import Sequence

from ..messages import NAME_CHARACTERS, Function
from ..reply.scanning import Part, Scanner, Wait
from .format import CallFormat


class CallReader:
    """Splits a reply that follows `CallRules` into text and calls, as it arrives.

    `free_text` says whether text may come around the calls. The blanks before a call are dropped.
    With `only_whole`, a call is kept back until its arguments have ended.
    """

    def __init__(
        self, form: CallFormat, functions: Sequence[Function], free_text: bool, only_whole: bool = False
    ) -> None:
        self._form, self._only_whole = form, only_whole
        self._functions = {function.name: function for function in functions}
        self._free_text = free_text
        #: A call begins with one of these.
        self._starts = [form.trigger]
        if not form.tagged:
            self._starts = [form.head + name + form.middle[:1] for name in self._functions]
        self._scanner, self._in_arguments = Scanner(self._parse), False
        self._unsent: list[Part] = []
        #: Whether the text has calls, and none that was broken off.
        self.has_whole_calls = False
        #: If the first call came inside a thought, the caller sets this to the tag that would close it.
        self.awaited_tag = ""

    def read(self, text: str, reason: str | None, cut_off: str = "") -> list[Part]:
        """`reason` is why the reply has ended, if it has. At "length", a call is given as far as it got.

        `cut_off` is what the model wrote after the end of the text, from a stop string on.
        """
        scan = self._scanner
        parts, self._unsent = self._unsent + scan.push(text, False), []
        if reason is not None:
            if self._in_arguments and cut_off.startswith(self._form.tail):
                # In some syntaxes, only the tail shows that the arguments are whole.
                parts += scan.push(self._form.tail, False)
            fragment = scan.held.lstrip()
            if (
                fragment
                and cut_off
                and any(each.startswith((fragment + cut_off)[: len(each)]) for each in self._starts)
            ):
                scan.kind_at_end = None
            parts += scan.push("", True)
        if self._only_whole and self._in_arguments and reason != "length":
            last = max(at for at, (kind, _) in enumerate(parts) if kind == "call")
            parts, self._unsent = parts[:last], parts[last:]
        return parts

    def _parse(self, scan: Scanner) -> Wait[None]:
        form = self._form
        if not ((self._free_text and form.tagged) or (yield from scan.sees_any(self._starts))):
            yield from scan.pass_all()
        yield from scan.pass_until(form.trigger, "text", trim=True)
        while (yield from self._pass_run(scan)):
            yield from self._pass_to_trigger(scan)

    def _pass_run(self, scan: Scanner) -> Wait[bool]:
        """Emits the calls that follow one trigger. Returns False if they are not well formed."""
        form = self._form
        scan.kind_at_end = None
        more = yield from scan.takes(form.after_trigger)
        while more:
            self.has_whole_calls = False
            name = yield from scan.span(NAME_CHARACTERS)
            if form.numbered:
                name = name.rpartition(form.id_marker)[0]  # The marker and the number could be in a name.
            elif form.id_marker and (yield from scan.takes(form.id_marker)):
                yield from scan.span(r"\w-")
            if name not in self._functions or not (yield from scan.takes(form.middle)):
                return False
            scan.emit("call", name)
            self._in_arguments = True
            yield from form.arguments.read(scan, self._functions[name])
            self._in_arguments, self.has_whole_calls = False, True
            if not (yield from scan.takes(form.tail)):
                return False
            more = bool(form.opening) and (yield from scan.takes(form.separator + form.head))
        return self.has_whole_calls and (yield from scan.takes(form.closing))

    def _pass_to_trigger(self, scan: Scanner) -> Wait[None]:
        """Emits what follows a run of calls, unless that is only blanks."""
        trigger = self._form.trigger
        blanks = yield from scan.span(r"\s")
        scan.held = blanks + scan.held
        if self.awaited_tag:
            scan.kind_at_end = "thought" if self._free_text else None
            end = yield from scan.pass_before([trigger, self.awaited_tag], "thought", trim=True)
            yield from scan.until(end)
            if end == trigger:
                return
            self.awaited_tag, scan.kind_at_end = "", None
            yield from scan.span(r"\s")
        scan.kind_at_end = "text" if self._free_text else None
        yield from scan.pass_until(trigger, "text", trim=True)
