"""Three ways in which models write thoughts and calls, each with a small chat template."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>"]
CHANNEL_TOKENS = [
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|call|>",
    "<|return|>",
]
#: Qwen's vocabularies have these as tokens, though not as special ones.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


class Syntax(NamedTuple):
    template: str
    #: Each spells a reply from its thought, and from a call's name and arguments or from the answer.
    call: Callable[[str, str, dict[str, Any]], str]
    answer: Callable[[str, str], str]
    #: The prompt has this before each tool's result.
    result: str
    special_tokens: list[str]


def _tagged_template(call: str) -> str:
    """As Qwen3.5's does, it refuses a system message that is not the first."""
    return (
        "{% if tools %}<|im_start|>tools{% for t in tools %}{{ '\\n' ~ t | tojson }}{% endfor %}"
        "<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role ~ '\\n' }}"
        "{% if m.role == 'system' and not loop.first %}{{ raise_exception('System first.') }}"
        "{% elif m.role == 'tool' %}<tool_response>{{ '\\n' ~ m.content }}</tool_response>"
        "{% elif m.role == 'assistant' %}"
        "{{ '<think>\\n' ~ m.reasoning_content ~ '\\n</think>\\n\\n' ~ m.content }}"
        "{% for c in m.tool_calls | default([]) | map(attribute='function') %}" + call + "{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n<think>\\n' }}{% endif %}"
    )


_JSON_TEMPLATE = _tagged_template(
    '<tool_call>\n{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}\n</tool_call>'
)
_ELEMENTS_TEMPLATE = _tagged_template(
    "<tool_call>\n<function={{ c.name }}>\n{% for key, value in c.arguments.items() %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
#: As gpt-oss's does, it leaves out a system message that is not the first.
_CHANNELS_TEMPLATE = (
    "<|start|>developer<|message|>{{ messages[0].content if messages[0].role == 'system' }}"
    "{% for t in tools or [] %}{{ '\\n' ~ t.function | tojson }}{% endfor %}<|end|>"
    "{% for m in messages if m.role != 'system' %}"
    "{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
    " to=functions.{{ c.name }}<|channel|>commentary json<|message|>{{ c.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}"
    "<|start|>tool to=assistant<|channel|>commentary<|message|>{{ m.content }}<|end|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "<|start|>assistant"
)


def _tagged(thought: str, text: str) -> str:
    return f"{thought}\n</think>\n\n{text}<|im_end|>"


def _json_call(thought: str, name: str, arguments: dict[str, Any]) -> str:
    return _tagged(
        thought, f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    )


def _element_call(thought: str, name: str, arguments: dict[str, Any]) -> str:
    elements = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return _tagged(thought, f"<tool_call>\n<function={name}>\n{elements}</function>\n</tool_call>")


def _after_analysis(thought: str, message: str) -> str:
    return f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant{message}"


def _channel_call(thought: str, name: str, arguments: dict[str, Any]) -> str:
    header = f" to=functions.{name}<|channel|>commentary json"
    return _after_analysis(thought, f"{header}<|message|>{json.dumps(arguments)}<|call|>")


def _channel_answer(thought: str, text: str) -> str:
    return _after_analysis(thought, f"<|channel|>final<|message|>{text}<|return|>")


SYNTAXES = {
    "json": Syntax(_JSON_TEMPLATE, _json_call, _tagged, "<tool_response>\n", SPECIAL_TOKENS),
    "elements": Syntax(_ELEMENTS_TEMPLATE, _element_call, _tagged, "<tool_response>\n", SPECIAL_TOKENS),
    "channels": Syntax(_CHANNELS_TEMPLATE, _channel_call, _channel_answer, " to=assistant<|", CHANNEL_TOKENS),
}
