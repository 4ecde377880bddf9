"""Anthropic's tools. A request only names those that Anthropic defines, so their schemas are here."""

# msgspec gives each struct its own empty default.

from __future__ import annotations

import re

import msgspec
from msgspec import Struct

from ....text.messages import Json, unsupported
from ...requests.fields import Other
from ...requests.tools import INTEGER, STRING, built_in, list_of, object_of, one_of


class CustomTool(Struct, tag="custom"):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None
    input_examples: list[Json] = []
    defer_loading: bool = False


Tool = CustomTool | Other

_POINT = list_of(INTEGER)
_FILE_ARGUMENTS = {
    "view_range": list_of(INTEGER) | {"description": "The first and the last line, counted from 1."},
    "file_text": STRING,
    "old_str": STRING,
    "new_str": STRING,
    "insert_line": INTEGER,
    "insert_text": STRING,
}
_FILE_COMMANDS = (
    "view shows the file or folder at path. create writes file_text. str_replace replaces old_str, which "
    "must occur exactly once, with new_str. insert puts insert_text after insert_line."
)
#: By a tool's type, without its date.
_DEFINED = {
    "bash": built_in(
        "Runs a command in a bash session that lasts between calls. restart starts a new session.",
        object_of({}, command=STRING, restart={"type": "boolean"}),
    ),
    "text_editor": built_in(
        f"Reads and edits text files. {_FILE_COMMANDS}",
        object_of({"command": one_of("view create str_replace insert"), "path": STRING}, **_FILE_ARGUMENTS),
    ),
    "memory": built_in(
        f"Keeps notes between conversations, as files under /memories. {_FILE_COMMANDS} delete removes path. "
        "rename moves old_path to new_path.",
        object_of(
            {"command": one_of("view create str_replace insert delete rename")},
            path=STRING,
            old_path=STRING,
            new_path=STRING,
            **_FILE_ARGUMENTS,
        ),
    ),
    "computer": built_in(
        "Uses a computer's mouse and keyboard. A coordinate is [x, y] in pixels. text is what to type, or a "
        "key such as ctrl+s. duration is in seconds.",
        object_of(
            {
                "action": one_of(
                    "screenshot key hold_key type cursor_position mouse_move left_click right_click "
                    "middle_click double_click triple_click left_click_drag left_mouse_down left_mouse_up "
                    "scroll wait"
                )
            },
            coordinate=_POINT,
            start_coordinate=_POINT,
            text=STRING,
            scroll_direction=one_of("up down left right"),
            scroll_amount=INTEGER,
            duration={"type": "number"},
        ),
    ),
}
_TOOLSETS = ("computer_toolset", "browser_toolset")


def name_of(tool: Tool) -> str:
    return tool.name if isinstance(tool, CustomTool) else str(tool.fields.get("name", tool.type))


def is_deferred(tool: Tool) -> bool:
    return tool.defer_loading if isinstance(tool, CustomTool) else bool(tool.fields.get("defer_loading"))


def definition_of(tool: Tool) -> Json | None:
    """Returns None for a hosted tool."""
    if isinstance(tool, CustomTool):
        description = tool.description
        if tool.input_examples:
            examples = msgspec.json.encode(tool.input_examples).decode()
            description = f"{description or ''}\n\nExamples of its input: {examples}".lstrip()
        return {"description": description, "parameters": tool.input_schema, "strict": tool.strict}
    kind = re.sub(r"_\d{8}$", "", tool.type)
    if kind in _TOOLSETS:
        raise unsupported("tools", f"The toolset {tool.type}")
    if "input_schema" in tool.fields:
        return {"description": tool.fields.get("description"), "parameters": tool.fields["input_schema"]}
    if kind == "computer":
        size = f"{tool.fields.get('display_width_px')} by {tool.fields.get('display_height_px')}"
        return _DEFINED[kind] | {"description": f"{_DEFINED[kind]['description']} The screen is {size}."}
    return _DEFINED.get(kind)
