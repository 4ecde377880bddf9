"""What the manifest says of the part of a model that reads pictures."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple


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

    #: The language model is given this token in a picture's rows.
    filler_id: int = 0
    #: A picture has at most this many tokens, unless it is 0.
    most_tokens: int = 0
    #: Whether RoPE's positions have axes for time, height and width.
    three_axes: bool = False
    #: Whether a picture's rows see each other, so that one step must take them all.
    two_way: bool = False

    #: The tower's blocks, and those whose results give features for the language model's deeper layers.
    layers: int = 1
    taps: tuple[int, ...] = ()
    #: The elements that a patch has in the stream, in RoPE's table, and of keys and values.
    width: int = 0
    rope_width: int = 0
    kv_width: int = 0
    page_size: int = 256
    #: The work of a block, in rows of the language model: for a patch in each sublayer, and for two patches.
    attention_cost: float = 1.0
    mlp_cost: float = 1.0
    pair_cost: float = 0.0

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge

    @property
    def sublayers(self) -> int:
        """Each block has two entry points: attention, and then an MLP."""
        return 2 * self.layers


class Piece(NamedTuple):
    """Some of the tower's work on a picture: whole sublayers, or a slice of the patches in one."""

    sublayers: range
    patches: range | None = None
    #: Attention takes all slices twice. The first time, it only stores their keys and values.
    only_keys: bool = False
