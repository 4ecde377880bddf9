"""Traces transformers' model on one token, under `torch.vmap`.

That gives a program for any rows in which only attention looks beyond a row. So whatever else the model does
with a sequence cannot mix the sequences of a batch: it either fails here, or shows in the comparison.
"""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...layers.traced import ROWS
from ...ops.batching import POSITION, ROW_FIELDS, TOKEN
from ...tracing.graph import Ref, Sizes
from ...tracing.tracer import Tracer
from .modeling import CacheStandIn, Refusal, decoder_layers, put, use_implementation
from .stand_ins import NAME, RECORDING, Recording

#: Most models take positions from the cache's length. The others need them, or a mask, as arguments.
_WAYS_TO_CALL = ((), ("position_ids",), ("attention_mask",), ("position_ids", "attention_mask"))
#: A buffer with more elements than this is stored with the weights.
_LARGEST_LITERAL = 4096
_LENGTHS = ("max_position_embeddings", "max_target_positions")


@dataclass(frozen=True)
class Trace:
    recording: Recording
    tokens: Ref
    #: What the base model returns.
    hidden: Ref | None


class _ScatterApart(torch.overrides.TorchFunctionMode):
    """Routers scatter in place, for which vmap has no rule."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.scatter_, Tensor.scatter_add_):
            return args[0].copy_(getattr(Tensor, func.__name__.removesuffix("_"))(*args, **kwargs or {}))
        return func(*args, **kwargs or {})


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """Returns the tensors that count as weights, under each of their names. Tied ones are the same object."""
    large = {n: t for n, t in model.named_buffers(remove_duplicate=False) if t.numel() > _LARGEST_LITERAL}
    return model.state_dict(keep_vars=True) | {n: t for n, t in large.items() if t.is_floating_point()}


def cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def record(model: Any) -> Trace:
    CacheStandIn(model, 0)  # This refuses any other state than keys and values.
    text = model.config.get_text_config(decoder=True)
    if not (longest := next((getattr(text, key) for key in _LENGTHS if getattr(text, key, None)), None)):
        raise Refusal("its config does not say how many positions it has")
    paths = {module: path for path, module in model.named_modules()}
    failures = []
    for arguments in _WAYS_TO_CALL:
        recording = Recording(Tracer(Sizes()), paths, longest)
        try:
            with _prepared(model, recording):
                return _record(model, recording, arguments)
        except Refusal:
            raise
        except Exception as error:
            failures.append((recording.block, error))
    raise max(failures, key=lambda failure: failure[0])[1]


def _record(model: Any, recording: Recording, arguments: tuple[str, ...]) -> Trace:
    tracer, hidden = recording.tracer, []

    def keep_hidden(module: Any, args: Any, output: Any) -> None:
        recording.call(None, output[0])
        hidden.append(tracer.nodes.pop().args[0])

    def one_token(token: Tensor, position: Tensor) -> Tensor:
        possible = {"position_ids": position.view(1, 1), "attention_mask": torch.ones(1, 1, dtype=torch.long)}
        given: dict[str, Any] = {name: possible[name] for name in arguments}
        given[cache_argument(model)] = cache = CacheStandIn(model, position)
        recording.end_section("", model(input_ids=token.view(1, 1), use_cache=True, **given).logits)
        cache.check(model)
        return token

    rows = tracer.input(ROWS, (tracer.sizes[ROWS], ROW_FIELDS), torch.int32)
    # Some models pass over their base model, and call the module in it that has the layers.
    inner = model.get_submodule(".".join(_first_layer(model).split(".")[:-2]))
    with (
        torch.no_grad(),
        tracer,
        _ScatterApart(),
        inner.register_forward_hook(keep_hidden),
        model.base_model.register_forward_hook(keep_hidden),
    ):
        # A padding row has the position -1, which must index no table.
        tokens, positions = rows[:, TOKEN].long(), rows[:, POSITION].clamp(min=0).long()
        torch.vmap(one_token)(tokens, positions)
    if not recording.attention:
        raise Refusal(
            "its attention does not go through transformers' attention interface", _first_layer(model)
        )
    return Trace(recording, tracer.ref(tokens), hidden[-1] if hidden else None)


def _first_layer(model: Any) -> str:
    return next(iter(decoder_layers(model)), "")


@contextlib.contextmanager
def _prepared(model: Any, recording: Recording) -> Iterator[None]:
    """Gives the model traced weights, the stand-ins, and hooks that mark the ends of its layers."""

    def before(module: Any, args: Any, kwargs: Any) -> None:
        if recording.block < 0:
            recording.end_section("", args[0] if args else kwargs["hidden_states"])

    def after(module: Any, args: Any, output: Any) -> None:
        recording.end_section(recording.paths[module], output if isinstance(output, Tensor) else output[0])

    with contextlib.ExitStack() as stack:
        traced: dict[int, Tensor] = {}
        for name, tensor in stored_tensors(model).items():
            if id(tensor) not in traced:
                flat = recording.tracer.input(
                    name, (math.prod(tensor.shape),), tensor.dtype, is_parameter=True
                )
                with recording.tracer:
                    traced[id(tensor)] = flat.view(tensor.shape)
            put(model, name, traced[id(tensor)])
            stack.callback(put, model, name, tensor)
        for layer in decoder_layers(model).values():
            stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(after))
        for module in model.modules():
            # Dynamic RoPE changes its frequencies only beyond the model's positions, which tank refuses.
            if vars(module).get("rope_type") == "dynamic":
                module.rope_type = "default"
                stack.callback(setattr, module, "rope_type", "dynamic")
        use_implementation(model, NAME, NAME)
        stack.callback(RECORDING.reset, RECORDING.set(recording))
        # For an op that it has no rule for, vmap would loop over the rows.
        allow_loops = torch._C._functorch._set_vmap_fallback_enabled  # type: ignore[attr-defined]
        stack.callback(allow_loops, True)
        allow_loops(False)
        yield
