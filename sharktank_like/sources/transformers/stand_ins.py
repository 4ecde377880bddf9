"""What transformers calls in place of its attention, its masks and its experts while a model is traced."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from ... import ops
from ...layers.traced import Attend, ChosenExperts
from ...ops.linear import RELU2, gated
from ...tracing.graph import Input, Result
from ...tracing.tracer import Tracer
from .modeling import Refusal

NAME = "tank"
#: Attention is given these tensors in passing. Any other would change what it sees.
_UNUSED = ("position_ids", "cache_position", "position_embeddings", "token_type_ids", "use_cache")


@dataclass(frozen=True)
class Boundary:
    """The target of a node that ends a section. Its operand is that section's result."""

    module: str


@dataclass
class Recording:
    tracer: Tracer
    paths: dict[torch.nn.Module, str]
    max_seq_len: int
    #: The number of the block that is running, or -1 in the embedding.
    block: int = -1
    #: Each mask that tank can apply, and its window.
    masks: list[tuple[Tensor, int]] = field(default_factory=list)
    #: The module that attends, and the one that holds experts, by block.
    attention: dict[int, str] = field(default_factory=dict)
    experts: dict[int, str] = field(default_factory=dict)

    def call(self, target: Any, *tensors: Tensor, width: int = 0) -> Tensor:
        """Notes a call on one token's tensors as a call on all rows, with a result of `width` if any."""

        def on_rows(*batched: Tensor) -> Tensor:
            rows = [each.reshape(len(each), -1) for each in batched]
            results = [Result((len(rows[0]), width), torch.float32)] if width else []
            return [*self.tracer.call(target, rows, results, has_effects=not width), rows[0]][0]

        return _OnRows.apply(on_rows, *tensors)

    def end_section(self, module: str, result: Tensor) -> None:
        self.call(Boundary(module), result)
        self.block += 1


RECORDING = contextvars.ContextVar[Recording]("recording")


class _OnRows(torch.autograd.Function):
    """Under `torch.vmap`, calls a function on the whole tensors, with the rows first."""

    @staticmethod
    def forward(function: Any, *tensors: Tensor) -> Tensor:
        raise Refusal("it does not depend on the tokens")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: Any, *tensors: Tensor) -> tuple[Tensor, int]:
        pairs = zip(tensors, in_dims[1:], strict=True)
        rows = (x.expand(info.batch_size, *x.shape) if at is None else x.movedim(at, 0) for x, at in pairs)
        return function(*rows), 0


def _mask(mask_function: Callable[..., Tensor], **_: Any) -> Tensor:
    """Some models have their window only in the mask, so it is read from there, up to the last position."""
    recording, zero, mask = RECORDING.get(), torch.zeros((), dtype=torch.long), torch.zeros(1, 1, 1, 1)

    def visible(position: int) -> Tensor:
        return mask_function(zero, zero, torch.tensor(position), torch.arange(position + 2))

    last = min(recording.max_seq_len, 2**21) - 1
    window = int(visible(last).sum())
    for position in {0, 1, window - 1, window, window + 1, last // 2, last - 1, last}:
        if 0 <= position <= last:
            keys = torch.arange(position + 2)
            if not torch.equal(visible(position), (keys <= position) & (keys > position - window)):
                return mask
    recording.masks.append((mask, 0 if window > last else window))
    return mask


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **given: Any,
) -> tuple[Tensor, None]:
    recording = RECORDING.get()
    window = next((window for mask, window in recording.masks if mask is attention_mask), None)
    if window is None:
        raise Refusal("its attention mask is neither transformers' causal one nor a sliding window")
    sinks = given.pop("s_aux", None)
    if extra := [name for name, each in given.items() if isinstance(each, Tensor) and name not in _UNUSED]:
        raise Refusal(f"its attention takes {extra[0]}, which tank's does not")
    if recording.block < 0 or recording.block in recording.attention:
        raise Refusal("it attends outside a layer, or twice in one")
    if any(x.shape[0] != 1 or x.shape[2] != 1 for x in (query, key, value)):
        raise Refusal("its attention sees more than the sequence's own tokens")
    recording.attention[recording.block] = recording.paths[module]
    if sinks is not None and not isinstance(sinks := recording.tracer.ref(sinks).node.target, Input):
        raise Refusal("its attention sinks are computed")
    heads, kv_heads, value_dim = query.shape[1], key.shape[1], value.shape[3]
    head_dim, scale = max(query.shape[3], value_dim), given.get("scaling") or query.shape[3] ** -0.5
    softmax = ops.Softmax(float(scale), window, cap=float(given.get("softcap") or 0))
    attend = Attend(recording.block, heads, kv_heads, head_dim, softmax, sinks=sinks.name if sinks else None)
    # The cache holds keys and values of one size, and zeros change no score.
    padded = (
        F.pad(x, (0, head_dim - x.shape[3])) if x.shape[3] < head_dim else x for x in (query, key, value)
    )
    out = recording.call(attend, torch.cat([x.flatten() for x in padded]), width=heads * head_dim)
    return out.view(1, 1, heads, head_dim)[..., :value_dim], None


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    recording = RECORDING.get()
    if recording.block < 0 or recording.block in recording.experts or len(hidden_states) != 1:
        raise Refusal("it calls experts outside a layer, or twice for a token")
    if module.has_post_expert_norm:
        raise Refusal("its experts have norms of their own")
    recording.experts[recording.block] = recording.paths[module]
    count, width, inner = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    routing = ops.Routing(count, top_k_index.shape[-1], "given", normalized=False)
    experts = ChosenExperts(
        recording.block, width, inner, routing, *_activation(module), biased=module.has_bias
    )
    chosen = top_k_index.reshape(-1, 1) == torch.arange(count)
    weights = torch.where(chosen, top_k_weights.reshape(-1, 1).float(), -torch.inf).amax(0)
    return recording.call(experts, hidden_states, weights, width=width).view(hidden_states.shape)


def _activation(module: Any) -> tuple[str, float, float]:
    """Finds the activation, limit and slope of `ops.Experts` that the module's gate equals."""
    sizes = torch.logspace(-2, 4, 19)
    first, second = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).T[:, None]
    if not module.has_gate:
        theirs, candidates = module.act_fn(first), [(RELU2, 0.0, 1.0)]
        second = first
    else:
        both = torch.cat([first, second], 1) if module.is_concatenated else torch.stack([first, second], 2)
        theirs, candidates = (
            module._apply_gate(both.flatten(1)),
            [("silu", 0.0, 1.0), ("gelu_tanh", 0.0, 1.0)],
        )
        if hasattr(module, "limit") and hasattr(module, "alpha"):
            candidates.append(("silu", float(module.limit), float(module.alpha)))
    for name, limit, slope in candidates:
        if torch.allclose(theirs, gated(name, first, second, limit, slope), rtol=1e-5, atol=1e-5):
            return name, limit, slope
    raise Refusal("its experts have an activation that tank's kernels lack")


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, _mask)
ExpertsInterface.register(NAME, _experts)
