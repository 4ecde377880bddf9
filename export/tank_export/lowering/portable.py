"""Lets stock IREE update the KV cache in place, for targets that have no tuned kernels."""

from __future__ import annotations

from iree.compiler import ir


def update_in_place(module: ir.Operation) -> None:
    """Edits a module that is compiled up to the phase "input".

    IREE imports a mutable argument without consuming it, so it copies the whole pool before the first
    write, and copies it back through a `hal.tensor.alias`. Both have to go.
    """
    for function in module.regions[0].blocks[0]:
        if function.operation.name != "util.func":
            continue
        body = list(function.regions[0].blocks[0])
        for alias in (op for op in body if op.operation.name == "hal.tensor.alias"):
            for op in body:
                if op.operation.name == "hal.tensor.import" and op.operands[0] == alias.storage:
                    op.attributes["consume"] = ir.UnitAttr.get(module.context)
        for alias in [op for op in body if op.operation.name == "hal.tensor.alias"]:
            alias.result.replace_all_uses_with(alias.source)
            alias.erase()
