"""What a round of speculation costs on this GPU, beside a plain step.

    python -m benchmarks.gpu.speculation FOLDER [BUNDLE ...] [--build-only TARGET]

FOLDER holds the Llama-3.1-8B shape in fp8 and in Q4_K_M, each with an EAGLE-3 head of the published shape.
They are built if they are missing, which needs the compiler. Weights are seeded, so they say nothing of how
many proposals a real head gets accepted: this times rounds, at a context of 1,024 and at a long one. A reply
made with proposals that are right is first scored alone, as in throughput.py.
"""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path

import tank_runtime
from benchmarks.common.gpu_bundles import chosen_bundles
from benchmarks.common.steps import RANDOM, step_time
from benchmarks.gpu.steps import SHAPES
from benchmarks.serving import throughput
from tank_runtime.engine import Generation
from tank_runtime.engine.speculation import Speculation, Speculator
from tank_runtime.engine.speculation.foreseeing import Foreseeing

HEAD = {
    "model_type": "llama", "vocab_size": 128256, "draft_vocab_size": 32000, "hidden_size": 4096,
    "intermediate_size": 14336, "num_hidden_layers": 1, "num_attention_heads": 32, "num_key_value_heads": 8,
}  # fmt: skip
LONG_CONTEXT = 16000
CHECKING_GOALS = {"fp8-kv": 1.12, "q4_k_m": 1.35}


class Replay(Foreseeing):
    """Proposes what it is told, by position, and then zeros."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens

    def continuation(self, generation: Generation, count: int) -> list[int]:
        return (self.tokens[len(generation.tokens) :] + [0] * count)[:count]

    def is_sure(self, generation: Generation) -> bool:
        return True


def check(model: tank_runtime.Model, with_head: Speculator) -> Speculator:
    """Checks replies with the head's proposals, and with ones that are mostly right. Returns the latter's."""
    prompt = RANDOM.integers(model.vocab_size, size=200).tolist()
    # Seeded weights leave near ties, which a step of one row and a step of five would break differently.
    replay = model.engine.speculation = Speculator(Replay([]), 4)
    replay.draft_budget = None
    plain = model.generate([prompt], 100, ignore_eos=True)[0].token_ids
    replay = Speculator(Replay(prompt + plain), 4)
    for speculation in (with_head, replay):
        model.engine.speculation, speculation.draft_budget = speculation, None
        reply = model.generate([prompt], 100, ignore_eos=True)[0].token_ids
        counts, error = speculation.counts, throughput.token_error(model, prompt, reply)
        same = next((i for i, token in enumerate(reply) if token != plain[i]), len(reply))
        print(f"{counts.accepted} of {counts.proposed} accepted, the first {same} tokens as before")
        if error > throughput.TOLERANCE or not counts.proposed:
            sys.exit(f"The reply is wrong: its token error is {error:.3f}.")
    if replay.counts.accepted < 50:
        sys.exit("Too few of the right proposals were accepted.")
    return replay


def head_of(bundle: Path) -> Path:
    return bundle.with_name(f"{bundle.name}-eagle3")


def build_head(bundle: Path, head: Path) -> None:
    import tank_export

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(HEAD))
        tank_export.build_head(folder, bundle, head)


def measure(bundle: Path) -> None:
    model = tank_runtime.load(bundle, 800, random_weights=0, prefix_cache=False, speculate=head_of(bundle))
    engine, with_head = model.engine, model.engine.speculation
    engine.speculation = Speculation()
    plain = step_time(model, 1).median
    long = step_time(model, 1, LONG_CONTEXT).median
    print(f"{bundle.name}, a plain step: {plain:.2f} ms, and {long:.2f} ms at a context of {LONG_CONTEXT:,}")
    replay = check(model, with_head)
    for name, speculation, ahead, counts, goal in (
        ("checking, waiting for the host,", replay, False, (1, 4, 7), "none"),
        ("checking", replay, True, (1, 4, 7), f"{CHECKING_GOALS[bundle.name]} for 4"),
        ("EAGLE-3, waiting for the host, with", with_head, False, (3,), "none"),
        ("EAGLE-3 with", with_head, True, (2, 3, 4), "1.3 for 3"),
    ):
        for count in counts:
            engine.speculation = speculation
            speculation.draft_tokens, speculation.can_accept = count, ahead
            took = step_time(model, 1).median
            print(f"{name} {count} proposals: {took:.2f} ms, {took / plain:.2f} plain steps (goal: {goal})")
    for name, speculation, count in (("checking", replay, 4), ("EAGLE-3 with", with_head, 3)):
        engine.speculation, speculation.draft_tokens = speculation, count
        took = step_time(model, 1, LONG_CONTEXT).median
        print(f"{name} {count} proposals at that long context: {took:.2f} ms, {took / long:.2f} plain steps")


def main() -> None:
    def add_head(bundle: Path) -> None:
        if not (head := head_of(bundle)).exists():
            build_head(bundle, head)

    builds = {name: (SHAPES[name].preset, SHAPES[name].options) for name in CHECKING_GOALS}
    for bundle in chosen_bundles(__doc__, builds, add_head):
        measure(bundle)


if __name__ == "__main__":
    main()
