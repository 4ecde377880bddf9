"""Stop strings: special tokens in them, and what near misses cost."""

import random
import re

import pytest

import tank_runtime
from support.toys import write_tokenizer
from tank_runtime.text.detokenizer import Detokenizer
from tank_runtime.text.reply.stops import Search, Stops
from tank_runtime.text.tokenization.tokenizer import _any_of


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return tank_runtime.load_tokenizer(folder)


@pytest.mark.parametrize(
    ("stop", "wanted", "tokens"),
    [
        (["<pad>"], "AB", 3),
        (["B<pad>"], "A", 3),
        (["<pad>C"], "AB", 4),
        (["<pad>C<s>"], "AB", 5),
        (["<s>", "never"], "ABC", 5),
        (["BC"], "A", 4),
        (["BC", "<pad>x"], "A", 4),
        (["<pad>x", "D<pad>"], "ABCD", None),
        (["pad", "<", ">"], "ABCD", None),
    ],
)
def test_a_special_token_matches_where_a_stop_string_spells_it(tokenizer, stop, wanted, tokens):
    detokenizer, text, stopped_at = Detokenizer(tokenizer, [40], stop).twin(), "", None
    for count, token in enumerate(tokenizer.encode("AB<pad>C<s>D"), 1):
        text += detokenizer.push(token)
        stopped_at = stopped_at or (count if detokenizer.stopped else None)
    assert (text + detokenizer.flush(), stopped_at) == (wanted, tokens)


def test_a_special_token_s_text_stops_also_when_it_is_spelled_out(tokenizer):
    detokenizer = Detokenizer(tokenizer, [40], ["<pad>"])
    assert "".join(map(detokenizer.push, tokenizer.encode("A<pa") + tokenizer.encode("d>B"))) == "A"


def test_the_library_and_the_command_stop_at_a_special_token(toy_bundle, tank):
    model, settings = tank_runtime.load(toy_bundle()), {"temperature": 100, "seed": 0, "ignore_eos": True}
    prompts = [f"Hello {n}" for n in range(8)]
    wholes = zip(prompts, model.generate(prompts, 200, **settings), strict=True)
    prompt, ids = next((prompt, whole.token_ids) for prompt, whole in wholes if 0 in whole.token_ids[1:])
    ids = ids[: ids.index(0) + 1]
    wanted = tank_runtime.Completion(model.tokenizer.decode(ids, skip_special_tokens=True), ids, "stop")
    assert model.generate(prompt, 200, stop="<pad>", **settings) == [wanted]
    assert "".join(model.stream(prompt, 200, stop="<pad>", **settings)) == wanted.text
    options = ["--temperature", 100, "--seed", 0, "--ignore-eos", "--max-tokens", 200, "--stop", "<pad>"]
    printed = tank("generate", toy_bundle(), "--prompt", prompt, "--json", *options)
    assert printed == {"text": wanted.text, "token_ids": ids, "finish_reason": "stop"}


def test_the_pattern_of_special_tokens_finds_the_longest():
    rng = random.Random(0)
    for _ in range(300):
        texts = sorted({"".join(rng.choices("a|(", k=rng.randint(1, 4))) for _ in range(rng.randint(1, 9))})
        plain, text = (
            "|".join(map(re.escape, sorted(texts, key=len)[::-1])),
            "".join(rng.choices("a|(b", k=40)),
        )
        assert re.findall(_any_of(texts), text) == re.findall(plain, text)


def test_exactly_what_may_begin_a_stop_string_is_held_back():
    rng = random.Random(0)
    for _ in range(500):
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 6))) for _ in range(rng.randint(1, 4))]
        search, text, given = Search(Stops(stops)), "", ""
        while len(text) < 30 and not search.stopped:
            text += (new := "".join(rng.choices("abcd", k=rng.randint(0, 4))))
            given += search.push(new)
            found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
            held = [at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in stops)]
            assert (given, search.stopped) == (text[: min(found)[1] if found else held[0]], bool(found))


def test_near_misses_cost_two_look_ups_a_character(monkeypatch):
    stops, calls = Stops("a" * 500 + chr(200 + n) + "a" * 499 for n in range(32)), []
    begin_with, search = stops.begin_with, Search(stops)
    monkeypatch.setattr(stops, "begin_with", lambda text: calls.append(1) or begin_with(text))
    text = ("a" * 700 + "b") * 3
    assert "".join(map(search.push, text)) == text and len(calls) <= 2 * len(text)
