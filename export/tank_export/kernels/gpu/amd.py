"""Mends what Triton compiles for AMD GPUs, before it becomes a code object."""

from __future__ import annotations

import re

from triton.compiler import CompiledKernel

from tank_runtime.errors import CompileError

_LDS_FIELDS = re.compile(r"(\.amdhsa_group_segment_fixed_size |\.group_segment_fixed_size: )0\b")
_WMMA = re.compile(r"^ *(%\S+) = (?:tail )?call (<\d+ x \w+>) @llvm\.amdgcn\.wmma\..*$", re.MULTILINE)


def assembly(compiled: CompiledKernel) -> str:
    """Keeps each of RDNA's matrix instructions where the source has it, by a use that cannot be moved.

    LLVM would sink a tile's last products into the branch of its masked store. The lanes of rows past the end
    are switched off there, yet they hold weights that every row needs, so the results would be wrong.
    """
    from triton._C.libtriton import llvm
    from triton.backends.amd.compiler import HIPBackend, HIPOptions

    llvm.init_targets()  # A kernel from Triton's cache has not done this.
    anchored, count = _WMMA.subn(r'\g<0>\n  call void asm sideeffect "", "v"(\2 \1)', compiled.asm["llir"])
    if count:
        return HIPBackend.make_amdgcn(anchored, {}, HIPOptions(arch=compiled.metadata.target.arch))
    if "v_wmma" in compiled.asm["amdgcn"]:
        raise CompileError(f"This Triton writes the products of {compiled.metadata.name} in an unknown way.")
    return compiled.asm["amdgcn"]


def with_static_lds(text: str, compiled: CompiledKernel) -> str:
    """Triton leaves shared memory for the launch to ask for, and IREE's HIP driver asks for none.

    Such memory starts where the kernel's own ends. That is at 0, so declaring it moves nothing.
    """
    text, count = _LDS_FIELDS.subn(rf"\g<1>{compiled.metadata.shared}", text)
    if count != 2:
        raise CompileError(f"This Triton declares the LDS of {compiled.metadata.name} in an unknown way.")
    return text


def hsaco(compiled: CompiledKernel) -> bytes:
    from triton.backends.amd.compiler import HIPBackend, HIPOptions

    text = with_static_lds(assembly(compiled), compiled)
    return HIPBackend.make_hsaco(text, {}, HIPOptions(arch=compiled.metadata.target.arch))
