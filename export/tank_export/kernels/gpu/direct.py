"""Runs the plans on torch tensors through Triton itself: on a GPU for tuning, or in its interpreter."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from sharktank_like.ops import Op
from sharktank_like.tensors import DTYPES, TensorType, bind_dims

from ..index import Size
from ..recorder import Buffer, Kernel, Recorder
from .backend import GpuBackend, split_constants, triton_function


class DirectRecorder(Recorder):
    """Collects the launches of `op` on `operands`. `run` performs them, and `outputs` holds the results."""

    backend: GpuBackend

    def __init__(self, backend: GpuBackend, op: Op, operands: Mapping[str, Any]) -> None:
        super().__init__(backend)
        inputs = op.inputs()
        tensors = {name: operands[name] for name in inputs}
        self.device = next(iter(tensors.values())).device
        self.launches: list[tuple[Kernel, Sequence[Size], dict[str, Any]]] = []
        dims = bind_dims(inputs, {name: tensor.shape for name, tensor in tensors.items()})
        for names in backend.adjacent(op):
            if len(names) > 1:
                tensors[names[0]] = torch.cat([tensors[name].flatten() for name in names])
        for name, type_ in op.outputs().items():
            if name not in tensors:
                tensors[name] = self.scratch(type_.dtype, *type_.sizes(dims)).handle
        self.outputs = {name: tensors[name] for name in op.outputs()}
        buffers = {name: Buffer(t, TensorType.of(t).dtype, tuple(t.shape)) for name, t in tensors.items()}
        backend.plan(op, self, buffers | {name: operands[name] for name in op.scalars})

    def scratch(self, dtype: str, *shape: Any) -> Buffer:
        # All bits set is NaN in the float types, so that reading what nothing wrote shows.
        tensor = torch.empty(shape, dtype=DTYPES[dtype], device=self.device)
        tensor.view(torch.uint8).fill_(0xFF)
        return Buffer(tensor, dtype, shape)

    def when(self, positive: Any, body: Callable[[], None]) -> None:
        if positive > 0:
            body()

    def dispatch(
        self, kernel: Kernel, grid: Sequence[Size], buffers: Sequence[Buffer], scalars: Sequence[Size]
    ) -> None:
        arguments: dict[str, Any] = dict(zip(kernel.scalars, scalars, strict=True))
        for (name, dtype), buffer in zip(kernel.buffers, buffers, strict=True):
            arguments[name] = buffer.handle.flatten().view(DTYPES[self.backend.pointee(dtype)])
        self.launches.append((kernel, grid, arguments))

    def run(self) -> None:
        for kernel, grid, arguments in self.launches:
            function, (constants, _) = triton_function(kernel.source), split_constants(kernel)
            if self.device.type == "cpu":
                function[tuple(grid)](**arguments, **constants)
            else:
                # The very code that a VMFB would hold, without the launcher's specializations.
                values = arguments | constants
                self.backend.compile_kernel(kernel)[tuple(grid)](
                    *(values[name] for name in function.arg_names)
                )
