"""Every kind of tool that a client runs, as a function for the model."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from ...text.messages import FieldError, Function, FunctionCall, Json, Tool, checked
from .fields import log_ignored

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


class Origin(NamedTuple):
    """The tool behind a function. Its calls go back to the client in that tool's shape."""

    type: str
    name: str
    namespace: str | None = None

    @property
    def function_name(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class Toolbox:
    """The functions of one request."""

    def __init__(self) -> None:
        self._listed: list[Tool] = []
        self._unlisted: dict[str, Tool] = {}
        #: By the name of the function.
        self.origins: dict[str, Origin] = {}

    def add(self, origin: Origin, definition: Json, listed: bool = True) -> str:
        """Returns the function as JSON. `definition` has the fields of a `Function` but its name.

        A tool that is loaded during a conversation is not `listed`. The caller writes it where it was
        loaded, so that the start of the prompt stays the same and is found in the prefix cache.
        """
        name = origin.function_name
        try:
            tool = Tool("function", checked(definition | {"name": name}, Function))
        except FieldError as error:
            raise FieldError(f"The tool {name[:200]!r} is not valid: {error}", "tools") from None
        if listed:
            self._listed.append(tool)
        else:
            self._unlisted[name] = tool
        self.origins[name] = origin
        return msgspec.json.encode(tool.function).decode()

    def leave_out(self, hosted_type: str) -> None:
        log_ignored(f"the hosted tool {hosted_type!a}")

    def remove(self, name: str) -> None:
        self._listed = [tool for tool in self._listed if tool.function.name != name]
        self._unlisted.pop(name, None)

    def chat_fields(self) -> Json:
        listed = {tool.function.name for tool in self._listed}
        unlisted = [tool for name, tool in self._unlisted.items() if name not in listed]
        return {"tools": self._listed, "unlisted_tools": unlisted}


def hosted_choice(tool: str) -> FieldError:
    message = f"tool_choice demands {tool}, a hosted tool, and this server runs no tools itself."
    return FieldError(message, "tool_choice", "unsupported_parameter")


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def object_of(required: Json, **optional: Json) -> Json:
    properties = required | optional
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


def list_of(items: Json) -> Json:
    return {"type": "array", "items": items}


def one_of(words: str) -> Json:
    return {"type": "string", "enum": words.split()}


def built_in(description: str, parameters: Json) -> Json:
    """It is strict, because a call that did not fit could not be put into the tool's own shape."""
    return {"description": description, "parameters": parameters, "strict": True}


def custom_tool(description: str | None, text_format: Json) -> Json:
    """A custom tool takes one text. A regex for it is enforced, and a Lark grammar is only shown."""
    # Chat completions nest the grammar's fields, and responses do not.
    grammar = nested if isinstance(nested := text_format.get("grammar"), dict) else text_format
    text, rule = dict(STRING), grammar.get("definition")
    if rule and grammar.get("syntax") == "regex":
        text["pattern"] = f"^(?:{rule})$"
    elif rule:
        description = f"{description or ''}\n\nThe input must follow this Lark grammar:\n{rule}".lstrip()
    return built_in(description or "", object_of({"input": text}))


def call_with(name: str, arguments: object) -> FunctionCall:
    return FunctionCall(name, msgspec.json.encode(arguments).decode())
