"""The entry points of a language model, of a drafter and of a tower, as functions made of ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from sharktank_like import ops
from sharktank_like.drafters.base import TARGET_IDS, Drafter
from sharktank_like.layers import Step
from sharktank_like.layers.base import Pictures
from sharktank_like.model.tower import COORDINATES, TowerModel
from sharktank_like.model.transformer import Transformer
from sharktank_like.ops.batching import PAGE_LIST, ROW_TABLE, ROWS
from sharktank_like.ops.linear import adapters_type
from sharktank_like.ops.pictures import PLACES
from sharktank_like.tensors import Dim, TensorType
from tank_runtime.errors import OptionError


class Function(NamedTuple):
    #: The body takes the model, the tensors that `types` lists, and then the integers that `scalars` names.
    body: Callable[..., Any]
    types: Mapping[str, TensorType]
    scalars: Sequence[str] = ()
    reads_weights: bool = False
    #: The body writes to these arguments.
    updates: Sequence[str] = ()


class Program(NamedTuple):
    model: Transformer | TowerModel
    entry_points: dict[str, Function]
    #: These are the bodies of the `Forward` ops that the entry points call.
    passes: dict[ops.Op, Function]


@dataclass(frozen=True)
class Forward(ops.Op, name="forward", version=2):
    """The whole model on a ragged batch. It is traced once, and the entry points call it."""

    vocab_size: int
    #: Each tensor of the cache has one entry in these two.
    page_elements: tuple[int, ...]
    pool_dtypes: tuple[str, ...]
    #: The op also returns the residual stream, of this `width`, before each layer and after the last.
    layers: int
    width: int
    dtype: str
    #: The width of the adapters tensor. None allows any, and 0 is for the pass without adapters.
    adapter_width: int | None = 0
    #: The vectors that a picture's row has, or 0 for the pass without pictures.
    picture_levels: int = 0
    scalars: ClassVar[tuple[str, ...]] = ("decode_rows",)

    def inputs(self) -> dict[str, TensorType]:
        types = {
            "rows": ROW_TABLE,
            "pages": PAGE_LIST,
            "outputs": TensorType((Dim("outputs"),), "i32"),
            **self.pools(),
        }
        if self.adapter_width != 0:
            types["adapters"] = adapters_type(self.adapter_width)
        if self.picture_levels:
            features = TensorType((Dim("features"), self.picture_levels * self.width), self.dtype)
            types |= {"features": features, "places": PLACES}
        return types

    def outputs(self) -> dict[str, TensorType]:
        streams = {f"stream{i}": TensorType((ROWS, self.width), self.dtype) for i in range(self.layers + 1)}
        return {"logits": TensorType((Dim("outputs"), self.vocab_size), "f32"), **self.pools(), **streams}

    def pools(self) -> dict[str, TensorType]:
        types = enumerate(zip(self.page_elements, self.pool_dtypes, strict=True))
        return {f"pool{i}": TensorType((Dim(f"pool{i}"), size), dtype) for i, (size, dtype) in types}


def language_program(model: Transformer, batch_sizes: Sequence[int]) -> Program:
    config, parts = model.config, model.layout.parts
    sizes = config.vocab_size, model.page_elements, model.pool_dtypes, config.layers, config.hidden_size
    plain, adapted = (Forward(*sizes, model.numerics.dtype, width) for width in (0, None))
    entries = {}
    for size in batch_sizes:
        entries[f"prefill_bs{size}"] = _rectangular(ops.PrefillRows(size, parts), plain, decode_rows=0)
        entries[f"decode_bs{size}"] = _rectangular(ops.DecodeRows(size, parts), plain, decode_rows=size)
    for suffix, op in (("", plain), ("_lora", adapted)):
        entries |= {f"step{suffix}": _entry(op, results=1), f"streams{suffix}": _entry(op)}
    forwards = [plain, adapted]
    if tower := model.checkpoint.tower:
        forwards += [replace(op, picture_levels=tower.config.use.levels) for op in forwards]
        entries |= {"streams_pictures": _entry(forwards[2]), "streams_pictures_lora": _entry(forwards[3])}
    small = [kind(config.vocab_size) for kind in (ops.Sample, ops.Constrain, ops.Score, ops.Trim)]
    entries |= {op.name: _entry(op) for op in (*small, ops.Feed(), ops.Accept())}
    if model.network.norm:
        entries["hidden"] = Function(
            Transformer.final_norm, {"x": plain.outputs()["stream0"]}, reads_weights=True
        )
    passes: dict[ops.Op, Function] = {
        op: Function(functools.partial(_forward, op), op.inputs(), op.scalars, True) for op in forwards
    }
    return Program(model, entries, passes)


def only_entry_points(program: Program, names: Sequence[str]) -> Program:
    """Keeps the entry points that `names` lists. "prefill" and "decode" stand for all their batch sizes."""
    kinds = {name: name.partition("_bs")[0] for name in program.entry_points}
    if unknown := [name for name in names if name not in {*kinds, *kinds.values()}]:
        known = ", ".join(dict.fromkeys(kinds.values()))
        raise OptionError(f"--entry-points names {unknown[0]!r}, which this model lacks. It has {known}.")
    kept = {name: each for name, each in program.entry_points.items() if {name, kinds[name]} & set(names)}
    return program._replace(entry_points=kept)


def drafter_program(model: Transformer) -> Program:
    """`draft` is `step` with features for each row. It also returns those for the next round."""
    drafter, dtype = model.config, model.numerics.dtype
    assert isinstance(drafter, Drafter)
    shape = Forward(
        drafter.draft_vocab_size, model.page_elements, model.pool_dtypes, 0, drafter.hidden_size, dtype
    )
    types = shape.inputs() | {"features": shape.outputs()["stream0"]}
    entries = {
        "draft": Function(_draft, types, shape.scalars, True, ["pool0"]),
        "sample": _entry(ops.Sample(drafter.draft_vocab_size)),
    }
    if merge := drafter.network.merge:
        streams = {
            f"stream{i}": TensorType((ROWS, drafter.target_width), dtype) for i in range(len(drafter.taps))
        }
        entries["merge"] = Function(merge, streams, reads_weights=True)
    if TARGET_IDS in model.checkpoint.tensors:
        entries["target_ids"] = Function(
            _target_ids, {"tokens": TensorType((ROWS,), "i32")}, reads_weights=True
        )
    return Program(model, entries, {})


def tower_program(model: TowerModel) -> Program:
    """Each sublayer is an entry point of its own, so that the runtime can stop after any."""
    config, dtype = model.config, model.numerics.dtype
    x, pixels = (
        TensorType((ROWS, config.hidden_size), dtype),
        TensorType((ROWS, 3 * config.patch_size**2), "u8"),
    )
    patches = {"pixels": pixels, "coordinates": TensorType((ROWS, COORDINATES), "i32")}
    entries = {"embed": Function(TowerModel.embed, patches, reads_weights=True)}
    pool = TensorType((Dim("pool"), *model.layout.page_elements(model.PAGE_SIZE)), dtype)
    rope = TensorType((ROWS, 2 * len(config.rope.frequencies)), "f32")
    types = {"x": x, "rope": rope, "rows": ROW_TABLE, "pages": PAGE_LIST, "pool": pool}
    for layer in range(config.layers):
        attend, mlp = (functools.partial(each, layer=layer) for each in (TowerModel.attend, TowerModel.mlp))
        entries[f"sublayer{2 * layer}"] = Function(attend, types, reads_weights=True, updates=["pool"])
        entries[f"sublayer{2 * layer + 1}"] = Function(mlp, {"x": x}, reads_weights=True)
    if config.last_norm:
        entries["norm"] = Function(TowerModel.norm, {"x": x}, reads_weights=True)
    merged = {f"merged{i}": TensorType((ROWS, config.merged_size), dtype) for i in range(config.use.levels)}
    return Program(model, entries | {"project": Function(TowerModel.project, merged, reads_weights=True)}, {})


def _forward(op: Forward, model: Transformer, *arguments: Any) -> Any:
    given = dict(zip([*op.inputs(), *op.scalars], arguments, strict=True))
    pools = [given[name] for name in op.pools()]
    step = Step(given["rows"], given["pages"], pools, given["decode_rows"], given.get("adapters"))
    if op.picture_levels and (tower := model.checkpoint.tower):
        step.pictures = Pictures(tower.config.use, given["features"], given["places"])
    streams = model.streams(step)
    return model.lm_head(streams[-1], step, given["outputs"]), *step.pools, *streams


def _draft(
    model: Transformer,
    rows: Tensor,
    pages: Tensor,
    outputs: Tensor,
    pool: Tensor,
    features: Tensor,
    decode_rows: int,
) -> Any:
    step = Step(rows, pages, [pool], decode_rows, extras={"features": features})
    assert isinstance(model.config, Drafter)
    results = model.config.draft(model, step, outputs)
    pool.copy_(step.pools[0])
    return results


def _target_ids(model: Transformer, tokens: Tensor) -> Tensor:
    return ops.TakeRows(1, "i32")(x=model.parameter(TARGET_IDS), indices=tokens)


def _call_in_place(op: ops.Op, **operands: Any) -> Any:
    """Calls `op`, writes the outputs that update an input back to it, and returns the others."""
    results = op(**operands)
    named = dict(zip(op.outputs(), results if isinstance(results, tuple) else [results], strict=True))
    for name in [name for name in named if name in operands]:
        operands[name].copy_(named.pop(name))
    return tuple(named.values())


def _entry(op: ops.Op, results: int | None = None) -> Function:
    """Makes an entry point that calls `op`, and returns all of its results or the first few."""

    def call(model: Transformer, *args: Any) -> Any:
        return _call_in_place(op, **dict(zip([*op.inputs(), *op.scalars], args, strict=True)))[:results]

    return Function(
        call, op.inputs(), op.scalars, updates=[name for name in op.outputs() if name in op.inputs()]
    )


def _rectangular(to_rows: ops.PrefillRows | ops.DecodeRows, forward: Forward, decode_rows: int) -> Function:
    """Makes `prefill_bsN` or `decode_bsN`, which take a padded batch and turn it into ragged rows."""
    types = to_rows.inputs() | forward.pools()

    def call(model: Transformer, *args: Tensor) -> Tensor:
        given = dict(zip(types, args, strict=True))
        rows, pages, outputs = to_rows(**{name: given.pop(name) for name in to_rows.inputs()})
        logits, *_ = _call_in_place(
            forward, rows=rows, pages=pages, outputs=outputs, decode_rows=decode_rows, **given
        )
        return logits.view(*args[0].shape, forward.vocab_size)

    return Function(call, types, updates=list(forward.pools()))
