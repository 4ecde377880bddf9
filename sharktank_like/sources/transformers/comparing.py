"""Compares a traced model with transformers' own, in f32, with one layer's weights in memory at a time.

Two sequences go through transformers as they are. tank takes them in a ragged batch, as chunks of a prompt
and then as single tokens from the cache. A third starts beyond every window, after made-up keys and values
that both sides are given. Each block gets transformers' input, so that a difference shows where it arises.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import eager_mask

from ... import quantize
from ...families.tensor_names import Tensors
from ...layers import Numerics, Step
from ...layers.traced import Attend, ChosenExperts
from ...model.checkpoint import Checkpoint
from ...model.transformer import Transformer
from ...progress import progress
from ...tensor_names import BIAS, WEIGHT
from ...tensors import UNQUANTIZED
from .modeling import CacheStandIn, Refusal, decoder_layers, head_path, path_of, put, use_implementation
from .recording import cache_argument, stored_tensors
from .sections import Traced
from .weights import joined_experts

_PAGE = 8
#: For each step, how many tokens each sequence adds. The last sequence is the one that starts late.
_STEPS = ((11, 3, 0), (1, 9, 5), (1, 1, 1), (1, 1, 1))
#: The made-up past is this long, or longer than the longest window.
_LEAST_PAST = 1024
#: A row may differ by this share of what the block adds to it. Sums in another order differ by far less.
_TOLERANCE = 1e-3
_AFTER_A_PAST = "tank_after_a_past"


@torch.no_grad()
def compare(traced: Traced, checkpoint: Checkpoint, found: Tensors) -> None:
    """Raises a `Refusal` if they differ. `found` has the checkpoint's tensors under transformers' names."""
    wide = quantize.drop_kv_scales(quantize.dequantize(checkpoint, "f32"))
    parameter = functools.cache(lambda name: wide.tensors[name].load())
    ours, config = Transformer(wide, Numerics(page_size=_PAGE), parameter), wide.config
    lengths = [sum(counts) for counts in zip(*_STEPS, strict=True)]
    if config.max_seq_len < 2 * max(lengths):
        raise Refusal(f"it has only {config.max_seq_len} positions")
    past = min(max(_LEAST_PAST, config.window + _PAGE), config.max_seq_len - lengths[-1]) // _PAGE * _PAGE
    generator = torch.Generator().manual_seed(0)
    special = getattr(traced.model.config.get_text_config(decoder=True), "pad_token_id", None)
    tokens = torch.randint(config.vocab_size, (len(lengths), max(lengths)), generator=generator)
    tokens = torch.where(
        tokens == (-1 if special is None else special), (tokens + 1) % config.vocab_size, tokens
    )
    # Page 1 holds the made-up past, which repeats it. Each sequence has two more of its own.
    pools = ours.new_pools(2 + 2 * len(lengths))
    pools[0][1] = torch.randn(pools[0].shape[1], generator=generator)

    with progress("Comparing with transformers", 3 * config.layers, "layer") as bar:
        theirs = _Reference(traced, wide, found, bar.update)
        near = theirs.run(tokens[:-1], use_cache=False)
        far = theirs.run_after(tokens[-1:, : lengths[-1]], past, functools.partial(_past, ours, pools[0][1]))
        steps, order = _steps(tokens, past, pools, ours.layout.parts)
        expected = [
            torch.stack([[*a, *b][sequence][i] for sequence, i in order])
            for a, b in zip(near, far, strict=True)
        ]
        ends = path_of(traced.model, traced.model.get_input_embeddings()), head_path(traced.model)
        counts = [len(step.rows) for step in steps]
        sections: list[Any] = [
            config.network.embedding,
            *(block[0] for block in config.network.blocks),
            config.network.lm_head,
        ]
        for i, section in enumerate(sections):
            given = expected[i - 1].split(counts) if i else [None] * len(steps)
            got = torch.cat([section(ours, step, x) for step, x in zip(steps, given, strict=True)])
            parameter.cache_clear()
            is_block = 0 < i <= config.layers
            _check(
                section, got, expected[i], expected[i - 1] if is_block else 0, section.module or ends[bool(i)]
            )
            bar.update(is_block)


def _check(section: Any, got: Tensor, expected: Tensor, before: Any, path: str) -> None:
    if not expected.isfinite().all():
        raise Refusal("transformers' own results are not finite, so the weights may be damaged", path)
    size = (expected - before).norm(dim=1) + 0.01 * expected.norm(dim=1)
    errors = ((got - expected).norm(dim=1) / size.clamp(min=1e-30)).nan_to_num(torch.inf).sort().values
    # At a near tie, a router may choose another expert for one row. A fault shows in several.
    error = errors[-2 if any(section.each(ChosenExperts)) else -1]
    if error > _TOLERANCE:
        raise Refusal(f"tank's results differ from transformers' by {error:.2g} of their size", path)


def _steps(
    tokens: Tensor, past: int, pools: list[Tensor], parts: int
) -> tuple[list[Step], list[tuple[int, int]]]:
    """Returns the steps, and the sequence and the token that each of their rows holds."""
    starts = [0] * (len(tokens) - 1) + [past]
    tables = [[1] * (start // _PAGE) + [2 + 2 * i, 3 + 2 * i] for i, start in enumerate(starts)]
    pages = [page * parts + part for table in tables for page in table for part in range(parts)]
    steps, order, done = [], [], [0] * len(tokens)
    for counts in _STEPS:
        rows = []
        for sequence, count in enumerate(counts):
            first_page, start = parts * sum(map(len, tables[:sequence])), starts[sequence]
            for i in range(done[sequence], end := done[sequence] + count):
                rows.append((int(tokens[sequence, i]), start + i, first_page, -1, start + end))
                order.append((sequence, i))
            done[sequence] = end
        steps.append(
            Step(torch.tensor(rows, dtype=torch.int32), torch.tensor(pages, dtype=torch.int32), pools)
        )
    return steps, order


def _past(model: Transformer, page: Tensor, index: int) -> Tensor:
    """Returns the keys and values that the `index`th layer with attention has in a page."""
    attend = list(model.network.each(Attend))[index]
    return page.view(-1, 2, attend.kv_heads, _PAGE, attend.head_dim)[model.layout.places[attend.layer].layer]


class _Reference:
    """transformers' model, whose layers get their weights when they are called and lose them afterwards."""

    def __init__(
        self, traced: Traced, wide: Checkpoint, found: Tensors, advance: Callable[[], object]
    ) -> None:
        self.model, self.advance = traced.model, advance
        self.stored, self.layers = stored_tensors(traced.model), decoder_layers(traced.model)
        loads: dict[int, Callable[[], Tensor]] = {}
        for own, origin in traced.origins.items():
            if own in wide.tensors:
                tensor = self.stored[origin.name]
                loads[id(tensor)] = functools.partial(
                    _restored, wide.tensors[own].load, origin.transposed, tensor.shape
                )
        for experts in wide.config.network.each(ChosenExperts):
            module = self.model.get_submodule(traced.experts[experts.layer])
            for name, tensor in module.named_parameters(recurse=False):
                stacks = experts.stacks[-1:] if name.startswith("down") else experts.stacks[:-1]
                own_tensors = [
                    wide.tensors[stack.name + (BIAS if name.endswith("_bias") else WEIGHT)]
                    for stack in stacks
                ]
                loads[id(tensor)] = functools.partial(joined_experts, module, own_tensors)
        self.loads = {name: loads[id(tensor)] for name, tensor in self.stored.items() if id(tensor) in loads}
        if traced.config.tied_embeddings and not wide.config.tied_embeddings:
            self.loads[head_path(self.model) + WEIGHT] = wide.tensors["output.weight"].load
        # What needs no decoding comes straight from the checkpoint, so that tank's layout is checked too.
        plain = {n: t for n, t in found.items() if n in self.loads and t.type.shape == self.stored[n].shape}
        self.loads |= {
            name: tensor.load for name, tensor in plain.items() if tensor.type.dtype in UNQUANTIZED
        }

    def run(self, tokens: Tensor, attention: str = "eager", **given: Any) -> list[Tensor]:
        """Returns the first layer's input, each layer's result and the logits, by sequence and token."""
        results: list[Tensor] = []

        def before(path: str, module: Any, args: Any, kwargs: Any) -> None:
            self._load([name for name in self.loads if name.startswith(f"{path}.")])
            if not results:
                results.append((args[0] if args else kwargs["hidden_states"]).clone())

        def after(path: str, module: Any, args: Any, output: Any) -> None:
            self._unload([name for name in self.loads if name.startswith(f"{path}.")])
            results.append((output if isinstance(output, Tensor) else output[0]).clone())
            self.advance()

        use_implementation(self.model, attention, "eager")
        inside = tuple(f"{path}." for path in self.layers)
        with contextlib.ExitStack() as stack:
            stack.callback(self._unload, list(self.loads))
            self._load([name for name in self.loads if not name.startswith(inside)])
            for path, layer in self.layers.items():
                stack.enter_context(
                    layer.register_forward_pre_hook(functools.partial(before, path), with_kwargs=True)
                )
                stack.enter_context(layer.register_forward_hook(functools.partial(after, path)))
            results.append(self.model(input_ids=tokens, **given).logits)
        return [_by_token(result, tokens.shape) for result in results]

    def run_after(self, tokens: Tensor, length: int, past: Callable[[int], Tensor]) -> list[Tensor]:
        """As `run`, where the model's own attention and masks also see `length` earlier tokens."""
        calls: Iterator[int] = iter(range(2**30))

        def attention(
            module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
        ) -> Any:
            held = past(next(calls)).repeat(1, 1, length // _PAGE, 1)
            key, value = (
                torch.cat([old[None, ..., : new.shape[3]], new], 2)
                for old, new in zip(held, (key, value), strict=True)
            )
            eager = sys.modules[type(module).__module__].eager_attention_forward
            return eager(module, query, key, value, *args, **kwargs)

        transformers.AttentionInterface.register(_AFTER_A_PAST, attention)
        transformers.AttentionMaskInterface.register(_AFTER_A_PAST, eager_mask)
        cache = {cache_argument(self.model): CacheStandIn(self.model, length)}
        return self.run(tokens, _AFTER_A_PAST, use_cache=True, **cache)

    def _load(self, names: Sequence[str]) -> None:
        for name in names:
            tensor = self.loads[name]().to(self.stored[name].dtype)
            put(self.model, name, torch.nn.Parameter(tensor, requires_grad=False))

    def _unload(self, names: Sequence[str]) -> None:
        for name in names:
            put(self.model, name, self.stored[name])


def _restored(load: Callable[[], Tensor], transposed: bool, shape: torch.Size) -> Tensor:
    return (load().T if transposed else load()).reshape(shape)


def _by_token(result: Tensor, shape: torch.Size) -> Tensor:
    """A model with several residual streams may hold them on a leading axis."""
    if result.shape[:2] != shape and result.shape[1:3] == shape:
        result = result.movedim(0, 2)
    return result.reshape(*shape, -1)
