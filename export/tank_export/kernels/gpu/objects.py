"""What Triton compiled, as the code object that IREE's driver for a target loads and launches."""

from __future__ import annotations

import re
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel, make_backend

from tank_runtime.machine.cuda import MACHINE_CODE_TARGETS

from ...disk import kernel_cache
from ...targets import TARGETS, Target
from . import amd


def triton_target(target: Target) -> GPUTarget:
    name = target.name
    architecture = name if object_kind(target) == "hsaco" else int(name[3:]) if name in TARGETS else 80
    return GPUTarget(target.driver, architecture, target.wave_size)


def object_kind(target: Target) -> str:
    return "cubin" if target.name in MACHINE_CODE_TARGETS else target.runs_on.object_kind


def triton_options(target: Target) -> dict[str, Any]:
    """A driver translates PTX up to its own version: CUDA 12.N brought PTX 8.N, up to 12.5."""
    return {"ptx_version": 80 + target.cuda_version[1]} if object_kind(target) == "ptx" else {}


def oldest_cuda(target: Target) -> tuple[int, int] | None:
    """Machine code needs a driver of its assembler's major version."""
    if (kind := object_kind(target)) != "cubin":
        return target.cuda_version if kind == "ptx" else None
    from triton.backends.nvidia.compiler import get_ptxas

    assembler = get_ptxas(triton_target(target).arch).version
    return max(target.cuda_version, (int(assembler.split(".")[0]), 0))


def code_object(compiled: CompiledKernel, target: Target) -> bytes:
    if object_kind(target) == "hsaco":
        return amd.hsaco(compiled)
    code = compiled.asm[object_kind(target)]
    return code.encode() if isinstance(code, str) else code


def in_clusters(compiled: CompiledKernel, size: int) -> CompiledKernel:
    """Makes the kernel itself ask for clusters of `size` programs, since IREE passes no launch attributes."""
    ptx = compiled.asm["ptx"].replace(".reqntid", f".reqnctapercluster {size}\n.reqntid", 1)
    target = compiled.metadata.target
    backend = make_backend(target)
    compiled.kernel = kernel_cache.cached(
        [ptx, backend.hash()], lambda: backend.make_cubin(ptx, {}, backend.parse_options({}), target.arch)
    )
    compiled.asm.update(ptx=ptx, cubin=compiled.kernel)
    return compiled


def argument_sizes(compiled: CompiledKernel) -> list[int]:
    """The size in bytes of each argument, as the compiled code declares it."""
    if "ptx" in compiled.asm:
        declared = compiled.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0]
        return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declared)]
    arguments = re.findall(r"\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", compiled.asm["amdgcn"])
    return [int(size) for size, kind in arguments if not kind.startswith("hidden")]
