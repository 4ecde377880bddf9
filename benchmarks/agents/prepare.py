"""The CPU time that a worker takes to prepare an agent's turn: 100 kB with 30 tools that it has seen before.

    python -m benchmarks.agents.prepare MODEL

MODEL is a bundle, a checkpoint folder or a GGUF file, of which only the tokenizer and the chat template are
read. The time runs from the request's bytes to its prompt and first mask. The target is 50 ms.
The baseline is a planner that keeps no tokens, and both must give the same prompt.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import tank_runtime
from tank_runtime.server import routes
from tank_runtime.server.requests.planning import Facts, Plan, Planner

TOOLS, TURNS, BYTES = 30, 20, 100_000
_PROSE = "".join(path.read_text() for path in sorted((Path(__file__).parents[2] / "docs").glob("*.md")))
_RANDOM = random.Random(0)


def prose(characters: int) -> str:
    start = _RANDOM.randrange(len(_PROSE) - characters)
    return _PROSE[start : start + characters]


def tool(number: int, strict: bool) -> dict[str, Any]:
    kinds = [{"type": "string", "maxLength": 524_288}, {"type": "integer", "minimum": 0}, {"type": "boolean"}]
    properties = {f"field_{at}": kinds[at % 3] | {"description": prose(80)} for at in range(5)}
    parameters = {"type": "object", "properties": properties, "required": ["field_0"]}
    function = {
        "name": f"tool_{number}",
        "description": prose(600),
        "parameters": parameters,
        "strict": strict,
    }
    return {"type": "function", "function": function}


def conversation(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    messages = [{"role": "system", "content": prose(8000)}, {"role": "user", "content": prose(200)}]
    while len(json.dumps([messages, tools])) < BYTES:
        messages += step(len(messages))
    return messages


def step(number: int) -> list[dict[str, Any]]:
    function = {"name": "tool_0", "arguments": json.dumps({"field_0": prose(100)})}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    asked = {"role": "assistant", "reasoning_content": prose(200), "tool_calls": [call]}
    return [asked, {"role": "tool", "tool_call_id": call["id"], "content": prose(2000)}]


def prepare(planner: Planner, body: bytes) -> tuple[list[int], float]:
    start = time.process_time()
    plan = routes.plan(planner, "chat", body)
    assert isinstance(plan, Plan)
    planner.prompter.grammars.compile(plan.reading.lark)
    return list(plan.prompts[0]), 1e3 * (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--template", type=Path, help="a chat template to use in place of the model's")
    parser.add_argument("--strict", action="store_true", help="make the tools strict")
    args = parser.parse_args()
    tokenizer = tank_runtime.load_tokenizer(args.model)
    if args.template:
        tokenizer.templates = {"default": args.template.read_text()}
    eos = (tokenizer.backend.token_to_id(tokenizer.roles["eos_token"]),)
    facts = Facts(tokenizer, ["model"], 2**18, tokenizer.backend.get_vocab_size(), eos)
    worker, baseline = Planner(facts, one_credential=True), Planner(facts)
    tools = [tool(number, args.strict) for number in range(TOOLS)]
    times: dict[str, list[float]] = {"next turn": [], "new conversation": [], "baseline": []}
    # The first round shows both planners the tools, and is not counted.
    for _ in range(1 + TURNS):
        messages = conversation(tools)
        for case, sent in (("new conversation", messages), ("next turn", messages + step(len(messages)))):
            body = json.dumps({"messages": sent, "tools": tools}).encode()
            (prompt, took), (wanted, took_whole) = prepare(worker, body), prepare(baseline, body)
            if prompt != wanted:
                sys.exit("The prompt differs from the one that is tokenized whole.")
            times[case].append(took)
        times["baseline"].append(took_whole)
    print(f"{len(body):,} bytes, {len(prompt):,} tokens")
    for case, (_, *each) in times.items():
        print(f"{case}: {statistics.median(each):.0f} ms ({min(each):.0f} to {max(each):.0f})")


if __name__ == "__main__":
    main()
