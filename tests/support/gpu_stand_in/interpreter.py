"""Runs a launch in Triton's interpreter, with exact fp8 and bf16 and with every address checked."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import ml_dtypes
import numpy as np
import quick_interpreter  # noqa: F401
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tank_export.kernels.gpu.backend import split_constants, triton_function

#: The interpreter holds these as unsigned integers, and rounds them wrongly.
NARROW = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
}
#: The start and the end of each allocation that the running kernel was given.
bounds = np.zeros((0, 2), np.uint64)


def values_of(handle):
    kind = NARROW.get(handle.dtype.scalar.name)
    return handle.data.view(kind).astype(np.float32) if kind else handle.data


def cast(_, handle, to, *rounding):
    stored = interpreter._get_np_dtype(to)
    return TensorHandle(values_of(handle).astype(NARROW.get(to.scalar.name, stored)).view(stored), to.scalar)


def dot(_, a, b, added, *precision):
    return TensorHandle(np.matmul(values_of(a), values_of(b), dtype=np.float32) + added.data, tl.float32)


def checked(access, mask_at):
    def call(builder, pointers, *more):
        addresses = pointers.data[np.broadcast_to(more[mask_at].data, pointers.data.shape)]
        if addresses.size:
            inside = (bounds[:, 0] <= addresses.min()) & (addresses.max() < bounds[:, 1])
            assert inside.any(), "it reaches outside its buffers"
        return access(builder, pointers, *more)

    return call


def patch_language(language, scope, patch=interpreter._patch_lang_core):
    """The interpreter's table of types lacks fnuz."""
    patch(language, scope)
    known = language.dtype.to_ir
    language.dtype.to_ir = lambda self, builder: self if self.name == "fp8e4b8" else known(self, builder)


interpreter._patch_lang_core = patch_language
InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
InterpreterBuilder.create_dot = dot
InterpreterBuilder.create_masked_load = checked(InterpreterBuilder.create_masked_load, 0)
InterpreterBuilder.create_masked_store = checked(InterpreterBuilder.create_masked_store, 1)


def execute(loaded, grid, values, allocations):
    global bounds
    bounds, arguments = np.array(allocations, np.uint64), {}
    for (name, kind), value in zip(loaded.signature.items(), values, strict=False):
        type_ = tl.str_to_ty(kind, None)
        data = np.array([value], np.uint64) if kind[0] == "*" else np.array([value], np.uint32).view(np.int32)
        arguments[name] = tl.tensor(TensorHandle(data, type_), type_)
    with np.errstate(all="ignore"):
        triton_function(loaded.kernel.source)[grid](**arguments, **split_constants(loaded.kernel)[0])
