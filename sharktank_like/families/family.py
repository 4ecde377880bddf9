"""What a family declares, so that its checkpoints can be read."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..fields import Fields
from ..model.config import ModelConfig
from .gguf_style import GgufStyle
from .tensor_names import Tensors


@dataclass(frozen=True)
class Family:
    #: The transformers class whose logits tank reproduces.
    model_class: str
    #: The class that holds the family's settings and builds its blocks.
    config_class: type[ModelConfig]
    #: Turns config.json into an instance of `config_class`.
    read_config: Callable[[Fields], ModelConfig]
    #: The checkpoint's name for each of our modules. `{}` stands for the layer's number.
    modules: Mapping[str, str]
    #: Drops, splits or shifts the checkpoint's tensors until they match `modules`.
    adapt: Callable[[Any, Tensors], Tensors]
    gguf: GgufStyle | None = None
    #: The maker's checkpoints name this code in `auto_map`. It became `model_class`, and tank never runs it.
    makers_code: str | None = None
    #: Like `adapt`, but it runs before quantized modules are read. It gives each expert its own modules.
    separate: Callable[[Any, Tensors], Tensors] = lambda config, tensors: tensors
    #: For checkpoints that carry a multi-token prediction head (`drafters/mtp.py`). It returns the config of
    #: a model that has only the head's block, and maps the prefixes of the head's tensors to that model's.
    #: A tensor whose new name does not start with "model." is a copy of one of the target's.
    mtp: Callable[[Any], tuple[ModelConfig, dict[str, str]]] | None = None
    #: Whether torchtune interleaves the rows of q and k, so that its adapters must be reordered.
    torchtune_interleaves: bool = False
    #: Whether the rows of gate and up alternate in the checkpoint's stacks of experts.
    gate_and_up_alternate: bool = False

    def source_name(self, name: str) -> str:
        """The checkpoint's name for our tensor `name`."""
        module, _, suffix = name.rpartition(".")
        number = re.compile(r"(?<=\.)\d+")
        return f"{self.modules[number.sub('{}', module)].format(*number.findall(module))}.{suffix}"
