"""What the readers of encoders share."""

from __future__ import annotations

import abc
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tank_runtime.bundle.dense import Dense

from ...fields import Fields
from ...model.checkpoint import Expected, check_tensors
from ...model.encoder import EncoderConfig
from ...quantize.ranges import narrow
from ...tensors import UNQUANTIZED
from ...towers.kind import read_activation
from ..source import Source

Shape = tuple[int, ...]
#: By a module's name in the checkpoint: tank's name for it, its weight's shape, and whether it has a bias.
Modules = dict[str, tuple[str, Shape, bool]]


class EncoderFamily(abc.ABC):
    #: A class with a head saves the encoder's tensors under this name.
    prefix: ClassVar[str]
    #: The tensors of heads begin with these. Those that a reranker does not use are left out.
    heads: ClassVar[tuple[str, ...]]

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self.config = self._read_config()
        if self.config.width % self.config.heads:
            raise fields.error("num_attention_heads", "must divide hidden_size")

    @abc.abstractmethod
    def _read_config(self) -> EncoderConfig: ...

    @abc.abstractmethod
    def _modules(self) -> Modules: ...

    @abc.abstractmethod
    def _classifier(self) -> list[tuple[str, Shape, bool, dict[str, Any]]]:
        """Lists a reranker's layers after the pooling: name, shape, bias and the settings of its `Dense`."""

    def _rearranged(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Turns the tensors that `_modules` names into those that the `Encoder` reads."""
        return tensors

    def classifier_pooling(self) -> Any:
        return "first"

    def read(
        self, source: Source, dtype: str, classifies: bool
    ) -> tuple[dict[str, Tensor], list[Dense], int]:
        """Returns the encoder's tensors, its classifier, and how many tensors of other heads are left out."""
        # Early checkpoints say gamma and beta, and saved the positions and segments, which hold no weights.
        found = {
            name.removeprefix(self.prefix)
            .replace("Norm.gamma", "Norm.weight")
            .replace("Norm.beta", "Norm.bias"): tensor
            for name, tensor in source.tensors().items()
            if not name.endswith(("embeddings.position_ids", "embeddings.token_type_ids"))
        }
        modules, classifier = self._modules(), self._classifier() if classifies else []
        layers = [(name, shape, has_bias) for name, (_, shape, has_bias) in modules.items()]
        layers += [each[:3] for each in classifier]
        expected: Expected = {f"{name}.weight": (shape, UNQUANTIZED) for name, shape, _ in layers}
        expected |= {f"{name}.bias": (shape[:1], UNQUANTIZED) for name, shape, has_bias in layers if has_bias}
        unused = [name for name in found if name.startswith(self.heads) and name not in expected]
        check_tensors({name: found[name] for name in found if name not in unused}, expected, str(source.path))

        def array(name: str) -> NDArray[np.float32]:
            return np.array(found[name].load().float().numpy())

        # The copies stay as they are if the mapped file changes.
        tensors = {
            own + suffix: narrow(found[name + suffix].load(), name + suffix, dtype).clone()
            for name, (own, _, has_bias) in modules.items()
            for suffix in (".weight", ".bias")[: 1 + has_bias]
        }
        dense = [
            Dense(array(f"{name}.weight"), array(f"{name}.bias") if has_bias else None, **settings)
            for name, _, has_bias, settings in classifier
        ]
        return self._rearranged(tensors), dense, len(unused)

    def _count(self, key: str, default: int | None = None, most: int = 2**24) -> int:
        value: int = self.fields.get(key, int) if default is None else self.fields.get(key, int, default)
        if not 0 < value <= most:
            raise self.fields.error(key, f"is {value}, and must be above 0 and at most {most}")
        return value

    def _positive(self, key: str, default: float) -> float:
        if (value := self.fields.get(key, float, default)) <= 0:
            raise self.fields.error(key, f"is {value}, and must be above 0")
        return float(value)

    def _activation(self, key: str) -> str:
        return read_activation(self.fields, key, "gelu")

    def _sizes(self) -> dict[str, Any]:
        return {
            "architecture": self.fields.get("model_type", str),
            "vocab_size": self._count("vocab_size"),
            "width": self._count("hidden_size"),
            "inner_width": self._count("intermediate_size"),
            "layers": self._count("num_hidden_layers", most=1024),
            "heads": self._count("num_attention_heads"),
        }
