"""Judges a kernel's results on the cases of `tank_export.selftest`."""

import torch
import torch.nn.functional as F

from tank_export.selftest import cases
from tank_runtime.verify.numbers import worst_row


def assert_matches(actual, wanted, tolerance):
    for name, want in wanted.items():
        have, want = (x.cpu().float() if x.is_floating_point() else x.cpu() for x in (actual[name], want))
        skipped = int(name == "cache")
        error = worst_row(have.numpy()[skipped:], want.numpy()[skipped:])
        assert error <= tolerance, f"{name} is off by {error:.2g}"


def assert_attends_as_torch(op, operands, out):
    q, k, v = (operands[name].float().transpose(1, 2) for name in ("query", "key", "value"))
    mask = operands["mask"].float() if op.mask else None
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        # Torch takes the root of the scale, so its sign goes into the queries.
        signed = q if op.scale > 0 else -q
        wanted = F.scaled_dot_product_attention(
            signed, k, v, mask, is_causal=op.causal, scale=abs(op.scale), enable_gqa=True
        )
    tolerance = 2e-5 if op.dtype == "f32" else 2e-3
    torch.testing.assert_close(out.cpu().float(), wanted.transpose(1, 2), atol=tolerance, rtol=tolerance)


def assert_overflow_spoils_its_row_alone(run, op):
    """`op` has an f16 cache. The first row's key, and then its value, gets an element that is too large."""
    for slot in (op.query_slots, op.slots - 1):
        operands = cases.attention_operands(op, "decode")
        operands["qkv"][0, slot * op.head_dim] = -(2.0**18)
        for results in (run(op, operands), cases.expected(op, operands)):
            assert results["out"].isfinite().all(1).tolist() == [False, True, True, True]
