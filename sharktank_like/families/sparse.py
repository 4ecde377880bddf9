"""What the families with experts share: their settings, and the layouts in which experts are saved."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from tank_runtime.errors import SourceError

from ..fields import Fields
from ..layers import Experts
from ..layers.experts import ROUTER, STACKS
from ..layers.network import Branch
from ..ops import Routing
from ..tensors import LazyTensor, TensorType
from . import llama
from .tensor_names import Tensors

S = TypeVar("S", bound="Sparse")
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
#: config.json gives the number of experts under either of these keys.
KEYS = ("num_experts", "num_local_experts")
FOLDER_KEYS = {"experts": KEYS[1], "chosen_experts": "num_experts_per_tok"}
GGUF_KEYS = {"expert_count": "experts", "expert_used_count": "chosen_experts"}
_MOST_EXPERTS, _MOST_CHOSEN = 1024, 64
_JOINED = re.compile(r"(.+\.experts)\.(gate_up|up|down)_proj(?:[._](\w+))?")


@dataclass(frozen=True)
class Sparse(llama.Llama):
    experts: int = 0
    chosen_experts: int = 0
    #: The inner size of an expert. With 0 it is `intermediate_size`.
    expert_size: int = 0
    #: Whether the family also has models without any experts.
    may_be_dense: ClassVar[bool] = False

    def mlp(self, layer: int) -> Branch:
        return self.mixture(layer)

    def mixture(self, layer: int) -> Experts:
        routing = Routing(self.experts, self.chosen_experts)
        return Experts(
            layer, self.hidden_size, self.expert_size or self.intermediate_size, routing, self.activation
        )

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.may_be_dense and not self.experts:
            return
        if (
            not 1 <= self.chosen_experts <= self.experts <= _MOST_EXPERTS
            or self.chosen_experts > _MOST_CHOSEN
        ):
            yield (
                f"it chooses {self.chosen_experts} of {self.experts} experts, and must choose from 1 to "
                f"{_MOST_CHOSEN} of at most {_MOST_EXPERTS}"
            )
        if not 0 <= self.expert_size <= 2**20:
            yield f"the experts' size is {self.expert_size}, and must be from 1 to {2**20}"


def with_experts(config: S, fields: Fields, experts: int, chosen: int) -> S:
    """`experts` and `chosen` are the defaults of the transformers class."""
    counts = {fields.get(key, int) for key in KEYS if key in fields} or {experts}
    if len(counts) > 1:
        raise fields.error(KEYS[0], f"contradicts {KEYS[1]}. Remove one of them")
    return replace(
        config, experts=counts.pop(), chosen_experts=fields.get("num_experts_per_tok", int, chosen)
    )


def modules(block: str, router: str, projections: tuple[str, ...] = PROJECTIONS) -> dict[str, str]:
    """Returns the checkpoint's names for the router and for the stacks, without the experts' numbers."""
    names = {stack: f"experts.{name}" for stack, name in zip(STACKS, projections, strict=True)} | {
        ROUTER: router
    }
    return {f"blk.{{}}.{ours}": f"model.layers.{{}}.{block}.{theirs}" for ours, theirs in names.items()}


def by_expert(
    config: Sparse, tensors: Tensors, projections: tuple[str, ...] = PROJECTIONS, interleaved: bool = False
) -> Tensors:
    """Splits `experts.gate_up_proj` and `experts.down_proj`, with their scales and biases, among the experts.

    Their axes are the experts and then the outputs, of which the gate has the first half or the even ones.
    """
    result: Tensors = {}
    for name, tensor in tensors.items():
        pieces, shape = {name: tensor}, tensor.type.shape
        if match := _JOINED.fullmatch(name):
            suffix = {None: "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}.get(
                match[3], match[3]
            )
            rows = shape[1] if len(shape) > 1 else 1
            if shape[:1] != (config.experts,) or (match[2] == "gate_up" and rows > 1 and rows % 2):
                raise SourceError(f"{name} is {tensor.type}, which does not fit {config.experts} experts.")
            if match[2] != "gate_up" or rows == 1:
                held = {"gate_up": projections[:2], "up": projections[1:2], "down": projections[2:]}[match[2]]
                spans = dict.fromkeys(held, slice(None))
            elif interleaved:
                spans = {projections[0]: slice(0, None, 2), projections[1]: slice(1, None, 2)}
            else:
                spans = {projections[0]: slice(rows // 2), projections[1]: slice(rows // 2, None)}
            pieces = {
                f"{match[1]}.{expert}.{projection}.{suffix}": LazyTensor(
                    TensorType((len(range(rows)[span]), *shape[2:]), tensor.type.dtype),
                    _piece(tensor, expert, span),
                )
                for projection, span in spans.items()
                for expert in range(config.experts)
            }
        if repeated := pieces.keys() & result.keys():
            raise SourceError(f"The checkpoint holds {min(repeated)} both alone and in a joined tensor.")
        result |= pieces
    return result


def joined(config: Sparse, tensors: Tensors, interleaved: bool = False) -> Tensors:
    """Returns the stacks as `experts.gate_up_proj` and `experts.down_proj`, which `by_expert` takes apart."""
    endings = {"weight": "", "bias": "_bias", "weight_packed": "_blocks", "weight_scale": "_scales"}
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors:
        if (match := re.fullmatch(r"(.+\.experts)\.(gate|down)_proj\.(\w+)", name)) and match[3] in endings:
            members = ("gate", "up") if match[2] == "gate" else ("down",)
            parts = [tensors[f"{match[1]}.{member}_proj.{match[3]}"] for member in members]
            whole = f"{match[1]}.{'_'.join(members)}_proj{endings[match[3]]}"
            result[whole] = _side_by_side(parts, config.experts, 2 if interleaved else 1)
    return result


def _side_by_side(stacks: list[LazyTensor], experts: int, axis: int) -> LazyTensor:
    (rows, *rest), dtypes = stacks[0].type.shape, {stack.type.dtype for stack in stacks}
    kind = TensorType(
        (experts, rows // experts * len(stacks), *rest), dtypes.pop() if len(dtypes) == 1 else "f32"
    )
    return LazyTensor(
        kind, lambda: torch.stack([s.load().unflatten(0, (experts, -1)) for s in stacks], axis).flatten(1, 2)
    )


def _piece(tensor: LazyTensor, expert: int, span: slice) -> Callable[[], Tensor]:
    return lambda: tensor.load()[expert][span] if len(tensor.type.shape) > 1 else tensor.load()[expert, None]
