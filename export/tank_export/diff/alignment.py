"""Lines two programs up, statement by statement, and folds what differs into few entries."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence

from rapidfuzz.distance import Indel, Levenshtein

from .structure import HOLE, Difference, Scope, Statement, clipped, without_layer

_TOKEN = re.compile(r"\s+|\d+(?:\.\d+)?(?:e[-+]?\d+)?|x(?=[\d?bfiu])|[A-Za-z_]\w*|.")
_GLOBAL = re.compile(r"@\S+")
_WIDTH, _LEAD, _SHOWN_STATEMENTS, _SHOWN_OPS = 104, 60, 2, 6
#: Unlike scopes are paired only if this share of their statements is the same.
_SIMILAR = 0.5

Pairs = list[tuple[Statement | None, Statement | None]]


def compare_programs(first: list[Scope], second: list[Scope]) -> list[Difference]:
    """Nothing differs only if each statement has an equal partner whose operands come from partners too."""
    folded: dict[Hashable, Difference] = {}

    def note(key: Hashable, what: str, place: str, lines: list[str]) -> None:
        folded.setdefault(key, Difference(what, [], lines)).places.append(place)

    scopes = _pair_scopes(first, second)
    aligned = {a: _align(a.statements, b.statements) for a, b in scopes.items()}
    partners = {a.symbol: b.symbol for a, b in scopes.items()}
    partners |= {a: b for pairs in aligned.values() for a, b in pairs if a and b}
    taken = set(partners.values())
    for scope, pairs in aligned.items():
        inside = f" in {scope.name[:48]}" if scope.name else ""
        for paired, run in itertools.groupby(pairs, key=all):
            if not paired:
                removed, added = (list(filter(None, side)) for side in zip(*run, strict=True))
                what = "replaced" if removed and added else "only in A" if removed else "only in B"
                place = f"A:{removed[0].line}" if removed else f"B:{added[0].line}"
                key = tuple(tuple(without_layer(each.key) for each in side) for side in (removed, added))
                note(key, what, place + inside, _listed("-", removed) + _listed("+", added))
                continue
            for a, b in run:
                assert a and b
                place = f"A:{a.line} B:{b.line}{inside}"
                if a.key != b.key:
                    edits, lines = _edits(a, b)
                    # A new type is one change wherever it shows. A new number belongs to its op.
                    op = "" if any(re.search("[a-z]{2}|[fi]\\d", old + new) for old, new in edits) else a.op
                    note((op, frozenset(edits)), _summary(edits), place, lines)
                elif (hole := _rewired(a, b, partners, taken)) is not None:
                    lines = [
                        _excerpt(sign, str(each), _offset(each, hole)) for sign, each in (("-", a), ("+", b))
                    ]
                    what = f"reads another value ({a.names[hole][:40]} -> {b.names[hole][:40]})"
                    note((a.op, hole), what, place, lines)
    for side, program, matched in (("A", first, set(scopes)), ("B", second, set(scopes.values()))):
        for scope in (scope for scope in program if scope not in matched):
            what = f"only in {side}: {scope.stem.rstrip('*')[:70]}"
            note((side, scope.stem), what, f"{side}:{scope.statements[0].line}", [])
    # Differences in the environment go last, as they are mostly job ids and ports.
    entries = sorted(folded.values(), key=lambda entry: "os.environ" in "".join(entry.lines[:1]))
    return [*_op_counts(first, second), *entries] if len(entries) > _SHOWN_OPS else entries


def _pair_scopes(first: list[Scope], second: list[Scope]) -> dict[Scope, Scope]:
    """Pairs scopes by name and content, then by content, then by name and likeness, and last by likeness."""
    numbers: dict[str, int] = {}
    content = {
        scope: tuple(numbers.setdefault(each.key, len(numbers)) for each in scope.statements)
        for scope in first + second
    }
    pairs = {first[0]: second[0]}
    for identity in (lambda s: (s.stem, content[s]), lambda s: content[s]):
        waiting, taken = collections.defaultdict(collections.deque), set(pairs.values())  # type: ignore[var-annotated]
        for scope in (scope for scope in second if scope not in taken):
            waiting[identity(scope)].append(scope)
        for scope in first:
            if scope not in pairs and waiting[identity(scope)]:
                pairs[scope] = waiting[identity(scope)].popleft()
    taken = set(pairs.values())
    candidates = [
        (a.stem == b.stem, Indel.normalized_similarity(content[a], content[b]), a, b)
        for a, b in itertools.product(
            [s for s in first if s not in pairs], [s for s in second if s not in taken]
        )
    ]
    for same_name, likeness, a, b in sorted(candidates, key=lambda each: each[:2], reverse=True):
        if (same_name or likeness >= _SIMILAR) and a not in pairs and b not in taken:
            pairs[a] = b
            taken.add(b)
    return {scope: pairs[scope] for scope in first if scope in pairs}


def _align(first: Sequence[Statement], second: Sequence[Statement], by_op: bool = False) -> Pairs:
    """Pairs equal statements, and between those, statements with the same op."""
    numbers: dict[str, int] = {}

    def label(statement: Statement) -> int:
        if not by_op:
            return numbers.setdefault(statement.key, len(numbers))
        # An op on a global goes with the same op on the same global.
        subject = "".join(_GLOBAL.findall(statement.key)[:1]) if ".global" in statement.op else ""
        return numbers.setdefault(statement.op + subject or statement.key.partition("=")[0], len(numbers))

    pairs: Pairs = []
    opcodes = Levenshtein.opcodes([*map(label, first)], [*map(label, second)])
    for equal, group in itertools.groupby(opcodes, key=lambda opcode: opcode.tag == "equal"):
        run = list(group)
        a, b = first[run[0].src_start : run[-1].src_end], second[run[0].dest_start : run[-1].dest_end]
        if equal:
            pairs += zip(a, b, strict=True)
        elif not by_op:
            pairs += _align(a, b, by_op=True)
        else:
            pairs += [*((each, None) for each in a), *((None, each) for each in b)]
    return pairs


def _rewired(
    a: Statement, b: Statement, partners: dict[Statement, Statement], taken: set[Statement]
) -> int | None:
    """Finds the first operand with another source. A source on one side only is a difference of its own."""
    for hole, (ours, theirs) in enumerate(zip(a.sources, b.sources, strict=True)):
        if ours is None or theirs is None:
            if ours is not theirs:
                return hole
        elif ours[0] in partners and theirs[0] in taken:
            same_shape = len(ours[0].names) == len(theirs[0].names)
            if partners[ours[0]] is not theirs[0] or (same_shape and ours[1] != theirs[1]):
                return hole
    return None


def _edits(a: Statement, b: Statement) -> tuple[list[tuple[str, str]], list[str]]:
    """Returns the distinct pieces of text that change, and an excerpt of both statements around the first."""
    old, new = _TOKEN.findall(a.key), _TOKEN.findall(b.key)
    edits: dict[tuple[str, str], None] = {}
    starts = []
    for equal, group in itertools.groupby(
        Levenshtein.opcodes(old, new), key=lambda each: each.tag == "equal"
    ):
        if not equal:
            run = list(group)
            pieces = old[run[0].src_start : run[-1].src_end], new[run[0].dest_start : run[-1].dest_end]
            was, now = (without_layer("".join(piece)).replace(HOLE, "_") for piece in pieces)
            edits[was, now] = None
            starts.append((run[0].src_start, run[0].dest_start))
    lines = []
    for sign, statement, tokens, start in zip("-+", (a, b), (old, new), starts[0], strict=True):
        before = "".join(tokens[:start])
        at = len(before) + sum(len(name) - 1 for name in statement.names[: before.count(HOLE)])
        lines.append(_excerpt(sign, str(statement), at))
    return list(edits), lines


def _summary(edits: list[tuple[str, str]]) -> str:
    shown = [" -> ".join(piece.strip()[:20] or "nothing" for piece in edit) for edit in edits[:2]]
    return "; ".join([*shown, "..."] if len(edits) > 2 else shown)


def _offset(statement: Statement, hole: int) -> int:
    return sum(map(len, [*statement.key.split(HOLE)[: hole + 1], *statement.names[:hole]]))


def _excerpt(sign: str, text: str, at: int = 0) -> str:
    return f"{sign} {clipped(text, max(0, min(at - _LEAD, len(text) - _WIDTH)), _WIDTH)}"


def _listed(sign: str, statements: list[Statement]) -> list[str]:
    lines = [_excerpt(sign, str(statement).strip()) for statement in statements[:_SHOWN_STATEMENTS]]
    if more := len(statements) - len(lines):
        lines.append(f"{sign} and {more} more")
    return lines


def _op_counts(first: list[Scope], second: list[Scope]) -> Iterator[Difference]:
    """Where much differs, this says more than any one entry. It counts the scopes that both have."""
    shared = {scope.stem for scope in first} & {scope.stem for scope in second}
    a, b = (
        collections.Counter(
            s.op
            for scope in side
            if scope.stem in shared
            for s in scope.statements
            if "." in s.op and not s.op.startswith("tl.")
        )
        for side in (first, second)
    )
    # The largest change for its size comes first, so an op that is new outranks a common one.
    changed = sorted(
        (op for op in a | b if a[op] != b[op]), key=lambda op: -((a[op] - b[op]) ** 2) / (a[op] + b[op])
    )
    if changed:
        lines = [f"{a[op]:6} -> {b[op]:<6} {op}" for op in changed[:_SHOWN_OPS]]
        yield Difference(f"the counts of {len(changed)} ops", [], lines)
