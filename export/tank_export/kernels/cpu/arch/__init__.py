"""Instruction sets. Each has a header here, which vector.h includes, and a record of how to compile it."""

from __future__ import annotations

from dataclasses import dataclass

from tank_runtime.machine.cpu_levels import CpuLevel


@dataclass(frozen=True)
class Architecture:
    #: IREE's loader knows an executable by this name.
    iree_format: str
    data_layout: str
    #: In these, "{cpu}" stands for LLVM's name of the level, and "{bits}" for the width of its vectors.
    clang_flags: tuple[str, ...]
    #: Every level is compiled with these features of LLVM.
    features: tuple[str, ...] = ()


_ARCHITECTURES = {
    "x86_64": Architecture(
        "embedded-elf-x86_64",
        "e-m:e-p270:32:32-p271:32:32-p272:64:64-i64:64-i128:128-f80:128-n8:16:32:64-S128",
        # Windows does not keep the bytes below the stack pointer.
        ("-march={cpu}", "-mprefer-vector-width={bits}", "-mno-red-zone"),
    ),
    "aarch64": Architecture(
        "embedded-elf-arm_64",
        "e-m:e-p270:32:32-p271:32:32-p272:64:64-i8:8:32-i16:16:32-i64:64-i128:128-n32:64-S128-Fn32",
        ("-mcpu={cpu}", "-mtune=neoverse-v2", "-fsigned-char"),
        # macOS and Windows keep this register for themselves.
        ("reserve-x18",),
    ),
}


def clang_flags(level: CpuLevel) -> list[str]:
    own = _ARCHITECTURES[level.architecture].clang_flags
    flags = [flag.format(cpu=level.llvm_cpu, bits=32 * level.lanes) for flag in own]
    for feature in _features(level):
        flags += ["-Xclang", "-target-feature", "-Xclang", feature]
    return [f"--target={level.architecture}-none-elf", *flags]


def iree_flags(level: CpuLevel) -> list[str]:
    """For the code that IREE generates itself."""
    return [
        f"--iree-llvmcpu-target-triple={_triple(level)}",
        f"--iree-llvmcpu-target-cpu={level.llvm_cpu}",
    ]


def hal_target(level: CpuLevel) -> str:
    own = _ARCHITECTURES[level.architecture]
    features = ",".join(f"+{name}" for name in own.features)
    return (
        f'#hal.executable.target<"llvm-cpu", "{own.iree_format}", {{cpu = "{level.llvm_cpu}", '
        f'cpu_features = "{features}", data_layout = "{own.data_layout}", '
        f'target_triple = "{_triple(level)}", native_vector_size = {4 * level.lanes} : index}}>'
    )


def _triple(level: CpuLevel) -> str:
    return f"{level.architecture}-unknown-unknown-eabi-elf"


def _features(level: CpuLevel) -> list[str]:
    return [f"+{name}" for name in (*_ARCHITECTURES[level.architecture].features, *level.extensions)]
