"""Rounding and packing against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch

from sharktank_like import formats

REFERENCE = {
    "fp8_fn": ml_dtypes.float8_e4m3fn,
    "fp8_fnuz": ml_dtypes.float8_e4m3fnuz,
    "fp6": ml_dtypes.float6_e3m2fn,
}


def hard_values(name):
    """Every value of the format, every tie between two, their f32 neighbours, and values out of range."""
    grid = np.arange(64 if name == "fp6" else 256, dtype=np.uint8).view(REFERENCE[name]).astype(np.float32)
    grid = np.unique(grid[np.isfinite(grid)])
    ties = (grid[1:] + grid[:-1]) / 2
    values = np.concatenate([grid * 10, grid, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9)])
    return values[len(values) % 4 :].astype(np.float32)


def rounded(values, name):
    largest = float(ml_dtypes.finfo(REFERENCE[name]).max)
    return values.clip(-largest, largest).astype(REFERENCE[name])


@pytest.mark.parametrize("name", ["fp8_fn", "fp8_fnuz"])
def test_fp8_codes(name):
    values = hard_values(name)
    codes = formats.saturate(torch.from_numpy(values), name).view(torch.uint8)
    np.testing.assert_array_equal(codes.numpy(), rounded(values, name).view(np.uint8))


@pytest.mark.parametrize("name", REFERENCE)
def test_nearest_values(name):
    values = np.append(hard_values(name), np.float32([1e-30, -1e-30, np.inf, -np.inf]))
    nearest = formats.CODED[name].nearest(torch.from_numpy(values)).numpy()
    np.testing.assert_array_equal(nearest, rounded(values, name).astype(np.float32))
    np.testing.assert_array_equal(np.signbit(nearest), np.signbit(values))


def test_fp6_survives_packing():
    values = hard_values("fp6")
    rows = np.stack([np.roll(values, len(values) // 4 * quarter) for quarter in range(4)])
    fp6 = formats.CODED["fp6"]
    packed = fp6.pack(fp6.nearest(torch.from_numpy(rows)))
    assert packed.shape == (4, len(values) * 3 // 4)
    np.testing.assert_array_equal(fp6.unpack(packed).numpy(), rounded(rows, "fp6").astype(np.float32))


def test_power_of_two_scales_use_the_top_binade():
    amax = torch.logspace(-6, 6, 500)
    scales = formats.CODED["fp8_fn"].scale_for(amax, pow2=True)
    assert (torch.frexp(scales).mantissa == 0.5).all()
    assert ((amax / scales > 224) & (amax / scales <= 448)).all()
