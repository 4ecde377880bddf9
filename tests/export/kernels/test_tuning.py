"""`tank tune`, as far as it goes without a GPU."""

import json

import pytest

from sharktank_like import ops
from tank_export.disk.cache_folder import tile_table
from tank_export.kernels.gpu.tiles import Tiles
from tank_export.targets import TARGETS
from tank_export.tuning.candidates import problems
from tank_export.tuning.command import ops_in
from tank_runtime.errors import OptionError


def test_a_tuned_tile_is_used_by_later_builds(toy_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("TANK_CACHE", str(tmp_path))
    target, used = TARGETS["sm_80"], ops_in(toy_bundle(dtype="bf16"))
    found = {problem.key: problem for problem in problems(used, Tiles(target))}
    assert {"decode 6/2x16 bf16", "linear 160x96 bf16 by bf16, rows 16"} <= found.keys()
    linear = found["linear 160x96 bf16 by bf16, rows 16"]
    assert isinstance(linear.op, ops.Linear) and linear.op.out_features == (96, 32, 32)
    present, *_, other = linear.candidates
    assert Tiles(target).linear(linear.op, 16) == present != other
    (table := tile_table(target.name)).parent.mkdir()
    table.write_text(json.dumps({linear.key: other}))
    assert Tiles(target).linear(linear.op, 16) == other
    table.write_text("[")
    with pytest.raises(OptionError, match="not a table of tiles"):
        Tiles(target)


def test_a_cpu_has_nothing_to_tune(toy_bundle, tank):
    assert "needs a GPU" in tank("tune", toy_bundle(), status=2)
