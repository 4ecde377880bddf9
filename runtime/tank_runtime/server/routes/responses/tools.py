"""The tools of /v1/responses. A request only names those that OpenAI defines, so their schemas are here."""

# msgspec gives each struct its own empty default.
# ruff: noqa: RUF012

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from ....text.messages import Json, unsupported
from ...requests.fields import Other
from ...requests.tools import (
    INTEGER,
    STRING,
    Origin,
    Toolbox,
    built_in,
    custom_tool,
    list_of,
    object_of,
    one_of,
)


class FunctionTool(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool = False


class CustomTool(Struct, tag="custom"):
    name: str
    description: str | None = None
    format: Json = {}
    defer_loading: bool = False


class Namespace(Struct, tag="namespace"):
    name: str
    tools: list[FunctionTool | CustomTool]
    description: str | None = None


Tool = FunctionTool | CustomTool | Namespace | Other


class BuiltIn(NamedTuple):
    """The model knows it as a function. The client gets an item whose type is that name and "_call"."""

    #: The item's field that holds the arguments.
    field: str
    definition: Json
    #: Fields that the item must also have, and arguments that it must have although the model need not.
    item_fields: Json = {}
    arguments: Json = {}


def _variant(kind: str, **required: Json) -> Json:
    return object_of({"type": one_of(kind), **required})


_POINT = {"x": INTEGER, "y": INTEGER}
_ACTION = {
    "anyOf": [
        _variant("click", button=one_of("left right wheel back forward"), **_POINT),
        _variant("double_click move", **_POINT),
        _variant("drag", path=list_of(object_of(_POINT))),
        _variant("scroll", scroll_x=INTEGER, scroll_y=INTEGER, **_POINT),
        _variant("keypress", keys=list_of(STRING)),
        _variant("type", text=STRING),
        _variant("screenshot wait"),
    ]
}
BUILT_IN = {
    "shell": BuiltIn(
        "action",
        built_in(
            "Runs shell commands, one after another, and returns their output.",
            object_of({"commands": list_of(STRING)}, timeout_ms=INTEGER, max_output_length=INTEGER),
        ),
    ),
    "local_shell": BuiltIn(
        "action",
        built_in(
            "Runs a program and returns its output. command lists the program and its arguments.",
            object_of(
                {"command": list_of(STRING)},
                working_directory=STRING,
                timeout_ms=INTEGER,
                env={"type": "object", "additionalProperties": STRING},
            ),
        ),
        arguments={"type": "exec", "env": {}},
    ),
    "apply_patch": BuiltIn(
        "operation",
        built_in(
            "Creates, changes or deletes one file. In diff, a line starts with + to add it, - to remove it "
            "or a space to keep it, and a line that starts with @@ begins a hunk. A new file has only + "
            "lines. The diff of a deletion is empty.",
            _variant("create_file update_file delete_file", path=STRING, diff=STRING),
        ),
    ),
    # The client gives this one's description and parameters.
    "tool_search": BuiltIn("arguments", {}, {"execution": "client"}),
    # The arguments of this one are the item's own fields.
    "computer": BuiltIn(
        "",
        built_in("Uses a computer's mouse and keyboard.", object_of({"actions": list_of(_ACTION)})),
        {"pending_safety_checks": []},
    ),
}
_COMPUTER_PREVIEW = built_in("Uses a computer's mouse and keyboard.", object_of({"action": _ACTION}))


def built_in_name(tool_type: str) -> str:
    return "computer" if tool_type.startswith("computer") else tool_type


def add_tool(toolbox: Toolbox, tool: Tool, listed: bool = True) -> list[str]:
    """Returns the JSON of each function that the tool became. A hosted tool becomes none."""
    if isinstance(tool, Other):
        if (definition := _built_in_definition(tool)) is None:
            toolbox.leave_out(tool.type)
            return []
        name = built_in_name(tool.type)
        return [toolbox.add(Origin(name, name), definition, listed)]
    namespace = tool if isinstance(tool, Namespace) else None
    functions = []
    for at, member in enumerate(tool.tools if isinstance(tool, Namespace) else [tool]):
        description = member.description
        if namespace and namespace.description and at == 0:
            about = f"About {namespace.name}.*: {namespace.description}"
            description = f"{description or ''}\n\n{about}".lstrip()
        if isinstance(member, CustomTool):
            kind, definition = "custom", custom_tool(description, member.format)
        else:
            kind = "function"
            definition = {
                "description": description,
                "parameters": member.parameters,
                "strict": member.strict,
            }
        origin = Origin(kind, member.name, namespace.name if namespace else None)
        functions.append(toolbox.add(origin, definition, listed))
    return functions


def _built_in_definition(tool: Other) -> Json | None:
    fields = tool.fields
    match tool.type, fields:
        case "tool_search", {"execution": "client"}:
            return {"description": fields.get("description"), "parameters": fields.get("parameters")}
        case _, {"execution": "client"}:
            raise unsupported("tools", f"The tool {tool.type}")
        case "tool_search", _:
            return None
        case "shell", {"environment": {"type": place}} if place != "local":
            return None
        case "computer_use_preview", _:
            return _COMPUTER_PREVIEW
    return BUILT_IN[tool.type].definition if tool.type in BUILT_IN else None
