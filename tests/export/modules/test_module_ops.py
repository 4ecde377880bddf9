"""Ops that IREE alone gets wrong, and a slice of the sweep over torch's samples, with verify=False."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from support import ROOT
from support.modules import Call, compiled
from tank_runtime.errors import RequestError

SWEEP = ROOT / "benchmarks/modules/sweep.py"


def assert_right(ours, function, x, tolerance=1e-5):
    wanted = function(x)
    for (name, y), result in zip(wanted.items(), ours(x.numpy()), strict=True):
        assert result.dtype == y.numpy().dtype and result.shape == y.shape, name
        if y.is_floating_point():
            np.testing.assert_allclose(result, y, tolerance, 2e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(result, y, err_msg=name)


def check(folder, function, x, tolerance=1e-5):
    assert_right(compiled(folder, Call(function), (x,), verify=False), function, x, tolerance)


def test_large_integers(tmp_path):
    def function(x):
        by = x.flip(0) // 2**20 * 2 + 1
        return {
            "floor": x // by,
            "negative": -x,
            "put": x.index_put((x[1:3] - 2,), x[3:5]),
            "take": x[x[1:3] - 2],
            "by -1": x // -1,
            "trunc": torch.div(x, by, rounding_mode="trunc"),
            "remainder": x % by,
            "fmod": x.fmod(-1_000_003),
            "cube": (x % 2**20) ** 3,
            "power": 3 ** (x % 19).int(),
            "right": x >> (x % 70),
            "left": x << (x % 70),
            "cos": x.cos(),
            "range": torch.arange(-0.9, 2.1, 2.0, dtype=torch.int32),
        }

    check(tmp_path, function, torch.tensor([0, 1, -1, 2**24 + 1, -(2**31) - 7, 2**53 + 1, -(2**62) + 3, 69]))


def test_powers_of_negative_and_special_floats(tmp_path):
    def function(x):
        constant = {f"to {each}": x**each for each in (-2, -1, -0.5, 0, 0.5, 1, 2, 2.5, 3, 5.0)}
        return {"each": x[:, None] ** x, "of -2": (-2.0) ** x, "of 0": 0.0**x, **constant}

    sizes = torch.tensor([0, 0.5, 1, 2, 2.5, 3, 5e9, 1e30])
    check(tmp_path, function, torch.cat([sizes, -sizes, torch.tensor([torch.inf, torch.nan])]), 2e-5)


def test_integer_divisors_that_would_end_the_process(tmp_path):
    ours = compiled(tmp_path, Call(lambda x: x[0] // x[1]), (torch.ones(2, 3).long(),), verify=False)
    assert ours(np.array([[7, -(2**63), 7], [1, -1, 2]])).tolist() == [7, -(2**63), 3]
    with pytest.raises(RequestError, match=r"divided by zero in Call, aten\.floor_divide"):
        ours(np.array([[7, 7, 7], [1, 0, 2]]))


def test_an_index_is_refused_exactly_where_torch_refuses_it(tmp_path):
    table = torch.arange(20.0).view(4, 5)
    uses = [
        lambda i: F.embedding(i + 0, table),
        lambda i: table[i],
        lambda i: table[:, i],
        lambda i: table.gather(1, i[None]),
        lambda i: table.index_select(-1, i),
        lambda i: table.take(i * 4),
        lambda i: table.index_put((i,), torch.tensor(1.0)),
        lambda i: table.scatter_add(0, i[None], table),
        lambda i: table.index_add(0, i, table[:1]),
        lambda i: F.one_hot(i, 3),
        lambda i: F.cross_entropy(table[:1], i, reduction="sum"),
    ]

    def function(x):
        return [use(x[i : i + 1]) for i, use in enumerate(uses)]

    zeros = torch.zeros(len(uses), dtype=torch.int64)
    ours = compiled(tmp_path, Call(function), (zeros,), verify=False)
    for place in range(len(uses)):
        for index in (-100, *range(-6, 7), 2**40):
            x = zeros.index_fill(0, torch.tensor(place), index)
            try:
                wanted = function(x)
            except (IndexError, RuntimeError):
                with pytest.raises(RequestError, match="an index is out of range"):
                    ours(x.numpy())
            else:
                np.testing.assert_allclose(ours(x.numpy())[place], wanted[place], 1e-5)


def test_positions_beyond_their_table(tmp_path):
    table = torch.randn(6, 2)
    module = Call(lambda x: x + F.embedding(torch.arange(x.shape[0]), table))
    ours = compiled(tmp_path, module, (torch.zeros(3, 2),), dynamic_shapes=({0: Dim("n")},))
    np.testing.assert_array_equal(ours(np.zeros((6, 2), np.float32)), table)
    with pytest.raises(RequestError, match=r"out of range in Call, aten\.embedding"):
        ours(np.zeros((7, 2), np.float32))


def test_bytes_and_bools(tmp_path):
    def function(x):
        flags, places = x > 100, torch.arange(4) // 2
        return {
            "softsign": F.softsign(x),
            "remainder": x % (x.flip(0) | 1),
            "sum": x.sum(),
            "argmax": x.argmax(),
            "clamp": flags.clamp_max(flags.flip(0)),
            "add": flags + flags,
            "put": flags.index_put((places,), flags, accumulate=True),
        }

    check(tmp_path, function, torch.tensor([255, 3, 128, 127], dtype=torch.uint8))


def test_large_floats(tmp_path):
    def function(x):
        return {
            "sin": x.sin(),
            "cos": x.cos(),
            "tan": x.tan(),
            "asinh": x.asinh(),
            "acosh": x.acosh(),
            "atan2": x.atan2(x.roll(1)),
            "fmod": x.fmod(0.7),
            "log10": x.log10(),
            "logcumsumexp": x.logcumsumexp(0),
        }

    values = [0, 0, -0.0, 1e-6, 1.5, 7.854, -9.25, 131071.3, -3e7, 4.7e18, 1e22, -1e31, 3e38]
    check(tmp_path, function, torch.tensor(values))


def test_scalars_are_rounded_as_in_torch(tmp_path):
    def function(x):
        return {
            "equal": x == 0.1,
            "above": x > 0.1,
            "nearest": F.interpolate(x[None, None], 6, mode="nearest-exact"),
            "bytes": (x * 100).to(torch.int8),
            "blocks": torch.block_diag(x[None], x[:, None]),
        }

    check(tmp_path, function, torch.tensor([0.1, 0.3, -0.7, 1.9]))


def test_halves_are_computed_in_f32(tmp_path):
    def function(x):
        return {"cosh": x.cosh(), "scaled": x * 1e5, "floor": x // 0.0503, "asinh": x.asinh()}

    check(tmp_path, function, torch.tensor([11.2, -0.01, 7, -8.5]).half(), 1e-3)


def test_adaptive_pooling_at_any_size(tmp_path):
    def function(x):
        return {"pooled": F.adaptive_avg_pool2d(x, 2)}

    shapes = ({1: Dim.AUTO, 2: Dim.AUTO},)
    ours = compiled(tmp_path, Call(function), (torch.zeros(3, 4, 6),), dynamic_shapes=shapes, verify=False)
    for shape in [(4, 6), (7, 3), (10, 12)]:
        assert_right(ours, function, torch.arange(3.0 * shape[0] * shape[1]).view(3, *shape))


def test_a_slice_of_torchs_samples():
    """In a process of its own, as importing those samples changes torch's settings."""
    done = subprocess.run(
        [sys.executable, SWEEP, "--seed", "0", "--count", "12"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout)
    assert sum(counts["ops"].values()) == 12 and counts["samples"]["right"] >= 25
