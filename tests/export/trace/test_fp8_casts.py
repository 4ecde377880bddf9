"""The casts that a trace holds in place of torch's, on every code and around every tie."""

import torch

from tank_export.trace import fp8

CODES = torch.arange(256, dtype=torch.uint8).view(fp8.FP8)


def test_widening_is_exact():
    torch.testing.assert_close(fp8.widen(CODES), CODES.float(), rtol=0, atol=0, equal_nan=True)


def test_narrowing_rounds_as_torch_does():
    values = CODES[:127].float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat(
        [values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1]), CODES[127:128].float()]
    )
    x = torch.cat([x, -x])
    torch.testing.assert_close(fp8.narrow(x).float(), x.to(fp8.FP8).float(), rtol=0, atol=0, equal_nan=True)
