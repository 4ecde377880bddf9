"""Reads the HAL code that IREE wrote for one op as a plan: its dispatches, copies and fills, in order."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from iree.compiler import ir

from sharktank_like.ops import Op
from tank_runtime.errors import CompileError

from ..kernels.index import Index, Size, round_up, smaller
from ..kernels.recorder import Buffer, Executable, Kernel, Recorder
from .memory import Place

_CONSTANT = "@__constant"
_CASTS = ("arith.index_cast", "arith.index_castui", "arith.extui", "arith.extsi")
_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
#: These allocate, submit, wait and check. Our command buffer and its barriers take their place.
_REPLACED = (
    *("hal.fence.", "hal.device.", "hal.buffer.assert", "hal.buffer_view.assert", "util.return"),
    *(f"hal.command_buffer.{name}" for name in ("create", "finalize", "execution_barrier")),
    *(f"hal.{name}" for name in ("buffer_usage", "memory_type", "element_type", "encoding_type")),
    *("util.global.load", "util.null"),
)


class Replay:
    def __init__(self, op: Op, program: str, prefix: str) -> None:
        """The names of its executables and constants start with `prefix`, so that ops can share a module."""
        self._op, self._module = op, ir.Module.parse(_self_contained(program), ir.Context())
        self._names: dict[str, str] = {}
        texts: list[str] = []
        with self._module.context:
            for each in self._module.body:
                if each.operation.name == "hal.executable":
                    name = self._names[each.attributes["sym_name"].value] = f"{prefix}_{len(texts)}"
                    ir.SymbolTable.set_symbol_name(each, name)
                    texts.append(_text(each))
            # The constants that IREE keeps in buffers come along, with the code that loads them.
            kinds = ("util.global", "util.initializer")
            loading = (_text(each) for each in self._module.body if each.operation.name in kinds)
            texts += (text.replace("@__device_0", "@device") for text in loading if _CONSTANT in text)
        self._constant = f"@{prefix}_constant"
        self.declarations = "\n".join(texts).replace(_CONSTANT, self._constant)
        blocks = ir.SymbolTable(self._module.operation)["op$async"].regions[0].blocks
        self._block = blocks[0]
        dispatches = (each for each in self._block if each.operation.name == "hal.command_buffer.dispatch")
        self.built = {
            (kernel := self._kernel(each)): Executable(kernel.source, len(each.constants))
            for each in dispatches
        }

    def plan(self, recorder: Recorder, operands: Mapping[str, Any]) -> None:
        names = dict.fromkeys([*self._op.inputs(), *self._op.scalars, *self._op.outputs()])
        known: dict[Any, Any] = dict(zip(self._block.arguments, map(operands.get, names), strict=False))

        def read(value: ir.Value) -> Any:
            if value not in known:
                raise self._refusal(f"a result of {value.owner.operation.name}")
            return known[value]

        for each in self._block:
            name = each.operation.name
            if name == "hal.device.queue.alloca":
                known[each.result] = recorder.scratch("u8", read(each.result_size))
            elif name == "util.global.load" and (symbol := str(each.attributes["global"])).startswith(
                _CONSTANT
            ):
                known[each.result] = Buffer(Place(symbol.replace(_CONSTANT, self._constant)), "u8", ())
            elif name.startswith(_REPLACED) or name == "hal.executable.lookup.function":
                continue
            elif name.startswith("hal.command_buffer."):
                self._command(each, recorder, read)
            else:
                known.update(zip(each.results, self._values(each, [*map(read, each.operands)]), strict=True))

    def _values(self, op: ir.OpView, operands: list[Any]) -> list[Any]:
        """Every integer is computed as an `index`, which has 64 bits."""
        name = op.operation.name
        if name == "arith.constant":
            return [int(op.attributes["value"].value)]
        if name == "hal.buffer_view.dim":
            return [operands[0].shape[op.attributes["index"].value]]
        if name in (*_CASTS, "hal.buffer_view.buffer", "util.assume.int"):
            return operands
        if name == "hal.buffer.subspan":
            return [_part(*operands)]
        if name == "util.align":
            return [round_up(*operands)]
        if name == "arith.trunci":
            return [Index("andi", (operands[0], 2**op.result.type.width - 1))]
        if name == "arith.cmpi":
            return [Index(f"cmpi {_PREDICATES[op.attributes['predicate'].value]},", tuple(operands))]
        if name.startswith("arith.") and str(op.result.type) in ("index", "i64", "i32"):
            return [Index(name.removeprefix("arith."), tuple(operands))]
        raise self._refusal(name)

    def _command(self, op: ir.OpView, recorder: Recorder, read: Any) -> None:
        name = op.operation.name.removeprefix("hal.command_buffer.")
        if name == "dispatch":
            bindings = zip(op.binding_buffers, op.binding_offsets, op.binding_lengths, strict=True)
            buffers = [_part(*map(read, binding)) for binding in bindings]
            grid = [read(size) for size in (op.workgroup_x, op.workgroup_y, op.workgroup_z)]
            constants = [read(constant) for constant in op.constants]
            launch = functools.partial(recorder.dispatch, self._kernel(op), grid, buffers, constants)
            recorder.when(functools.reduce(smaller, grid), launch)
        elif name in ("copy_buffer", "fill_buffer"):
            length = read(op.length)
            target = _part(read(op.target_buffer), read(op.target_offset), length)
            if name == "copy_buffer":
                source = _part(read(op.source_buffer), read(op.source_offset), length)
                recorder.when(length, lambda: recorder.copy(source, target))
            else:
                recorder.when(length, lambda: recorder.fill(target, read(op.pattern), op.pattern.type.width))
        else:
            raise self._refusal(op.operation.name)

    def _kernel(self, dispatch: ir.OpView) -> Kernel:
        executable, *rest = ir.SymbolRefAttr(dispatch.entry_point.owner.attributes["entry_point"]).value
        return Kernel("::".join(f"@{part}" for part in (self._names[executable], *rest)), (), (), (), ())

    def _refusal(self, what: str) -> CompileError:
        return CompileError(
            f"IREE compiles {self._op.in_words()} to code that needs the host during a step ({what}). "
            "Its sizes must follow from those of its operands, and not from their values."
        )


def _text(op: ir.OpView) -> str:
    return op.operation.get_asm(use_local_scope=True, assume_verified=True)


def _self_contained(program: str) -> str:
    """Writes each constant where it is used. A blob at the module's end starts with its alignment."""
    body, _, resources = program.partition("{-#")
    blobs = dict(re.findall(r'([\w.]+): "0x\w{8}(\w*)"', resources))
    return re.sub(r"dense_resource<([\w.]+)>", lambda match: f'dense<"0x{blobs[match[1]]}">', body)


def _part(buffer: Buffer, offset: Size, length: Size) -> Buffer:
    """A plan that is run only to count its scratch memory has operands that lie nowhere."""
    place = buffer.handle and Place(buffer.handle.buffer, buffer.handle.offset + offset)
    return Buffer(place, "u8", (length,))
