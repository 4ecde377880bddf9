"""Runs code on tensors that hold no data, and notes each ATen op that it calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .graph import Input, Node, Ref, Result, Sizes
from .simplifying import DECOMPOSITIONS, keeps_order

aten = torch.ops.aten
#: A larger constant belongs among the weights, not in the program.
LARGEST_CONSTANT = 2**16
#: These keywords say where a result lies, which changes no value.
_PLACEMENT = ("layout", "pin_memory", "memory_format", "non_blocking")


class TraceError(Exception):
    """The code does something that a compiled program cannot. The caller adds where."""


class Traced(Tensor):
    """It claims to be on the CPU, so that constants made on its device keep their values."""

    ref: Ref
    #: A view has the call that made it, and is made again once the tensor that it shows has changed.
    viewing: tuple[Any, Traced, Sequence[Any]] | None = None
    changes = 0
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(ref: Ref, strides: Sequence[int] | None = None) -> Traced:
        tensor = Tensor._make_wrapper_subclass(
            Traced, ref.shape, strides, dtype=ref.dtype, device=torch.device("cpu")
        )
        tensor.ref = ref
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise TraceError("it keeps a tensor from an earlier call")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({self.dtype}, {list(self.shape)})"

    @property
    def root(self) -> Traced:
        return self.viewing[1].root if self.viewing else self


class Tracer(TorchDispatchMode):
    """While it is entered, `nodes` gains a node for each op on a `Traced` tensor, without side effects."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.nodes: list[Node] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first op would import Dynamo, which takes longer than a whole trace."""
        return False

    def input(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, is_parameter: bool = False
    ) -> Traced:
        return self.call(Input(name, is_parameter), [], [Result(tuple(shape), dtype)])[0]

    def call(
        self, target: Any, operands: Sequence[Any], results: Sequence[Result], has_effects: bool = False
    ) -> list[Traced]:
        """Notes a call that is not torch's, and returns its results."""
        arguments = [self.ref(each) if isinstance(each, Tensor) else each for each in operands]
        self.nodes.append(node := Node(target, arguments, results, has_effects=has_effects))
        return [Traced.of(node.result(i)) for i in range(len(results))]

    def ref(self, tensor: Tensor) -> Ref:
        """Returns what the tensor holds now."""
        if not isinstance(tensor, Traced):
            if tensor.is_meta:
                raise TraceError("it reads a tensor that has no values")
            if tensor.numel() > LARGEST_CONSTANT:
                raise TraceError(f"it uses a constant of {tensor.numel()} elements. Store that as a weight")
            self.nodes.append(node := Node(tensor.clone(), [], [Result(tuple(tensor.shape), tensor.dtype)]))
            return node.result()
        if tensor.viewing and tensor.changes != tensor.root.changes:
            func, shown, rest = tensor.viewing
            (tensor.ref,) = self._note(func, [shown, *rest], {}, [tensor])
            tensor.changes = tensor.root.changes
        return tensor.ref

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        if not any(isinstance(x, Traced) or (type(x) is int and self.sizes.factors(x)[1]) for x in leaves):
            return func(*args, **kwargs)
        if func in DECOMPOSITIONS or func._can_decompose():
            with self:
                if (
                    result := DECOMPOSITIONS.get(func, func.decompose)(*args, **kwargs)
                ) is not NotImplemented:
                    return result
        if func.namespace != "aten" or func.overloadpacket in (aten.as_strided, aten.as_strided_):
            raise TraceError(f"IREE cannot compile {func}")
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & _tags(func, leaves):
            raise TraceError("it branches on, or takes a size from, a tensor's values. Use torch.where")
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise TraceError(f"{func.overloadpacket} draws random numbers")
        if func._schema.is_mutable:
            return self._update(func, args, kwargs)
        return self._compute(func, args, kwargs)

    def _compute(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        meta_args, meta_kwargs = tree_map_only(Tensor, _without_data, (args, kwargs))
        if any(argument.name == "device" for argument in func._schema.arguments):
            meta_kwargs["device"] = "meta"
        if (made := func(*meta_args, **meta_kwargs)) is None:
            return None  # An assertion has no result.
        likes = [made] if isinstance(made, Tensor) else list(made)
        refs = self._note(func, args, kwargs, likes)
        results = [Traced.of(ref, like.stride()) for ref, like in zip(refs, likes, strict=True)]
        if func.is_view and isinstance(args[0], Traced):
            results[0].viewing, results[0].changes = (func, args[0], args[1:]), args[0].root.changes
        return results[0] if isinstance(made, Tensor) else type(made)(results)

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], likes: Sequence[Tensor]) -> list[Ref]:
        kwargs = {name: value for name, value in kwargs.items() if name not in _PLACEMENT}
        args, kwargs = tree_map_only(Tensor, self.ref, (args, kwargs))
        results = [Result(tuple(like.shape), like.dtype) for like in likes]
        if same := keeps_order(func, args, kwargs, results[0]):
            return [same.reshaped(*results[0].shape)]
        self.nodes.append(node := Node(func, args, results, kwargs))
        return [node.result(i) for i in range(len(results))]

    def _update(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Traced:
        """Computes the new value apart, and lets the tensor and all its views stand for that."""
        tensor = args[0]
        if func is aten.copy_.default and args[1] is tensor:
            return tensor
        packet = getattr(aten, func.overloadpacket.__name__.removesuffix("_"), None)
        if "out" in kwargs or torch.Tag.inplace_view in func.tags or not hasattr(packet, func._overloadname):
            raise TraceError(f"{func} works in place. Use the form that returns a new tensor")
        if not isinstance(tensor, Traced) or isinstance(tensor.root.ref.node.target, Input):
            raise TraceError("it writes into a weight, a constant or the cache. Only an op can keep state")
        with self:
            self._write(tensor, getattr(packet, func._overloadname)(*args, **kwargs).to(tensor.dtype))
        return tensor

    def _write(self, tensor: Traced, new: Tensor) -> None:
        if tensor.viewing is None:
            tensor.ref, tensor.changes = self.ref(new), tensor.changes + 1
            return
        func, shown, rest = tensor.viewing
        if func in _INVERSES:
            self._write(shown, _INVERSES[func](shown, new, *rest))
        elif keeps_order(func, [self.ref(shown), *rest], {}, Result(tuple(tensor.shape), tensor.dtype)):
            self._write(shown, new.reshape(shown.shape))
        else:
            raise TraceError(f"it writes through {func}. Compute a new tensor instead")


_INVERSES: dict[Any, Callable[..., Tensor]] = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.t.default: lambda shown, new: new.t(),
    aten.transpose.int: lambda shown, new, first, second: new.transpose(first, second),
    aten.permute.default: lambda shown, new, axes: new.movedim(list(range(new.ndim)), axes),
}


def _tags(func: Any, leaves: Sequence[Any]) -> set[torch.Tag]:
    """Indexing is tagged as if it always had a mask."""
    masks = [x for x in leaves[1:] if isinstance(x, Tensor) and x.dtype == torch.bool]
    return set() if func is aten.index.Tensor and not masks else set(func.tags)


def _without_data(tensor: Tensor) -> Tensor:
    strides = tensor.stride() if math.prod(tensor.shape) else [1] * tensor.ndim
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="meta")
