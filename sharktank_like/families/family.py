"""What a family declares, so that its checkpoints can be read."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tank_runtime.errors import SourceError

from ..fields import Fields
from ..model.config import ModelConfig
from .folder_style import FolderStyle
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
    #: a model that has only the head's blocks, and maps the prefixes of the head's tensors to that model's.
    #: A tensor whose new name does not start with "model." is a copy of one of the target's.
    mtp: Callable[[Any], tuple[ModelConfig, dict[str, str]]] | None = None
    #: A checkpoint that has a tokenizer and no chat template gets the one in this file.
    chat_template: Path | None = None
    #: Whether torchtune interleaves the rows of q and k, so that its adapters must be reordered.
    torchtune_interleaves: bool = False
    #: Whether the rows of gate and up alternate in the checkpoint's stacks of experts.
    gate_and_up_alternate: bool = False
    #: How `tank convert --format hf` writes the family. The default suits one that is saved as Llama is.
    folder: FolderStyle = dataclasses.field(default_factory=FolderStyle)

    def variant(
        self,
        model_class: str,
        config_class: type[ModelConfig],
        modules: Mapping[str, str] | None = None,
        read_more: Callable[[Fields], Mapping[str, Any]] = lambda fields: {},
    ) -> Family:
        """Returns a family whose checkpoints are like this one's, with more `modules` and other blocks.

        `read_more` gives the fields that `config_class` adds.
        """

        def read_config(fields: Fields) -> ModelConfig:
            base = self.read_config(fields)
            shared = {each.name: getattr(base, each.name) for each in dataclasses.fields(base)}
            return config_class(**shared | dict(read_more(fields)))

        every = {**self.modules, **(modules or {})}
        own: dict[str, Any] = {"read_config": read_config, "modules": every, "gguf": None, "mtp": None}
        return dataclasses.replace(self, model_class=model_class, config_class=config_class, **own)

    def source_name(self, name: str) -> str:
        """The checkpoint's name for our tensor `name`."""
        module, _, suffix = name.rpartition(".")
        number = re.compile(r"(?<=\.)\d+")
        if (pattern := number.sub("{}", module)) not in self.modules:
            raise SourceError(f"The family of {self.model_class} has no entry {pattern!r} in its modules.")
        return f"{self.modules[pattern].format(*number.findall(module))}.{suffix}"
