"""What the manifest says of the part of a model that reads pictures."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Tower:
    #: This is "idefics3", "qwen3_vl", "gemma3", "gemma4" or "mistral3", and decides how pictures are resized.
    kind: str
    #: In a prompt, this token stands for one square of a picture.
    token_id: int
    #: A patch has this many pixels a side, and a token's square has `merge` patches a side.
    patch_size: int
    merge: int
    #: The tower reads only squares of this many pixels a side, or pictures of any shape if it is 0.
    image_size: int = 0
    #: The settings of the checkpoint's image processor, under transformers' names. A GGUF file has only some.
    processor: dict[str, Any] = field(default_factory=dict)

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge
