"""Conversations, tools and constraints as OpenAI's and vLLM's APIs write them, and their checks."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from ..errors import RequestError

Json = dict[str, Any]
#: A function's name is made of this regex class.
NAME_CHARACTERS = r"\w.:/-"
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
S = TypeVar("S", bound=Struct)
_MEDIA = {"image": "image", "screenshot": "image", "audio": "audio", "video": "video", "file": "file"}


class FieldError(RequestError):
    """Names the field at fault."""

    def __init__(self, message: str, param: str | None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code

    def __reduce__(self) -> tuple[Any, ...]:
        return FieldError, (str(self), self.param, self.code)


def unsupported(param: str, what: str | None = None) -> FieldError:
    message = f"{what or param} is not supported. Leave it out of the request."
    return FieldError(message, param, "unsupported_parameter")


def unreadable(part_type: str, role: str, param: str, why: str = "tank reads only text and pictures") -> str:
    """Returns the note that replaces a part of a tool's result. In any other message the part is an error.

    An agent cannot take back what its tool returned, so an error there would end its session.
    """
    what = next((name for word, name in _MEDIA.items() if word in part_type), part_type)
    if role in ("tool", "function"):
        return f"[{what} left out: {why}]"
    raise FieldError(
        f"The {part_type} in a {role} message cannot be read, as {why}.", param, "unsupported_content"
    )


def checked(fields: Json, kind: type[S]) -> S:
    """A field that is None counts as absent. One that `kind` lacks is refused."""
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in fields:
        if name not in kind.__struct_fields__:
            raise unsupported(name[:100])
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        place = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise FieldError(f"{error}.".replace("`$.", "`"), place[1] if place else None) from None


class Closed(Struct, forbid_unknown_fields=True):
    pass


class Function(Closed, omit_defaults=True):
    name: Annotated[str, Meta(pattern=rf"\A[{NAME_CHARACTERS}]{{1,128}}\Z")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Closed):
    type: Literal["function"]
    function: Function


class Named(Struct):
    name: str


class NamedTool(Struct, tag="function"):
    function: Named


class Allowed(Closed):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class AllowedTools(Closed, tag="allowed_tools"):
    allowed_tools: Allowed


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class PictureUrl(Struct):
    url: str
    #: The model's own processor decides how large a picture is.
    detail: str | None = None


class PicturePart(Struct, tag="image_url"):
    image_url: str | PictureUrl


Part = TextPart | RefusalPart | PicturePart


class FunctionCall(Struct):
    name: str
    arguments: str


class CustomCall(Struct):
    name: str
    input: str


class ToolCall(Struct):
    id: str
    function: FunctionCall | None = None
    custom: CustomCall | None = None
    type: Literal["function", "custom"] = "function"


class Message(Struct):
    """Open to other fields, as clients send a reply back with whatever they added to it."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    refusal: str | None = None
    #: Clients use either name, and some put objects of their own there.
    reasoning_content: Any = None
    reasoning: Any = None
    audio: None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            texts = (part.text for part in self.content if not isinstance(part, PicturePart))
            return "".join(texts) or self.refusal or ""
        return self.content or self.refusal or ""

    @property
    def pictures(self) -> list[str]:
        """The URLs of its pictures."""
        parts = self.content if isinstance(self.content, list) else []
        given = (part.image_url for part in parts if isinstance(part, PicturePart))
        return [each if isinstance(each, str) else each.url for each in given]

    @property
    def thoughts(self) -> str:
        given = (self.reasoning_content, self.reasoning)
        return next((text for text in given if text and isinstance(text, str)), "")


Messages = Annotated[list[Message], Meta(min_length=1)]
Tools = Annotated[list[Tool], Meta(max_length=1024)]
ToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedTools


class Chat(Closed, kw_only=True):
    """All that decides a chat's prompt, and the calls that its reply may make."""

    messages: Messages
    tools: Tools = []
    #: The model may call these too, but the template does not list them: a message has described them.
    unlisted_tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    #: A thought is ended once it has this many tokens.
    thinking_budget: Annotated[int, Meta(ge=0)] | None = None
    chat_template_kwargs: Json = {}
    #: None means true, unless the final message is continued.
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def pictures(self) -> list[str]:
        return [url for message in self.messages for url in message.pictures]

    @property
    def offered(self) -> list[Tool]:
        """The tools that the prompt lists."""
        return [] if self.tool_choice == "none" else self.tools

    @property
    def callable_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else [*self.tools, *self.unlisted_tools]

    @property
    def tempted(self) -> bool:
        """Whether the model, with no tool to call, has to be kept from calling one."""
        calls = (m.role in ("tool", "function") or m.tool_calls or m.function_call for m in self.messages)
        return self.tool_choice == "none" or bool(self.tools) or any(calls)


class Structure(Closed):
    """What an answer must be. One field is set."""

    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    #: It is written in GBNF or Lark.
    grammar: str | None = None
