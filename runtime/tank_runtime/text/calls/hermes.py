"""JSON between tags: Qwen 2.5 and 3, Granite 4 and SmolLM3. Models with no syntax are asked for this one."""

from .format import CallFormat

HERMES = CallFormat("<tool_call>", '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n")
