"""What a family, a layer and an op declare, and what the rest of tank makes of it."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tank_export
import tank_runtime
from benchmarks.common.toy import TOY_PRESET
from sharktank_like import families, ops
from sharktank_like.families import llama
from sharktank_like.families.gemma3 import Gemma3
from sharktank_like.formats import SCHEMES, WeightFormat
from sharktank_like.sources.opening import open_source
from support.family_toys import reference_logits, seeded_tokens
from support.toys import write_toy
from tank_export.building.options import OPTIONS
from tank_export.kernels import backend_for
from tank_export.kernels.recorder import Operands
from tank_export.lowering.hal import kernels_of
from tank_export.targets import TARGETS
from tank_runtime.errors import CompileError, SourceError


class Uneven(llama.Llama):
    """Its second block has a KV head for each query head."""

    def attention(self, layer):
        return dataclasses.replace(
            super().attention(layer), kv_heads=self.heads if layer == 1 else self.kv_heads
        )


def test_a_family_whose_layers_need_two_pools(tmp_path, monkeypatch, tank):
    def read_config(fields):
        return Uneven(**vars(llama.read_config(fields)) | {"architecture": "uneven"})

    family = dataclasses.replace(llama.FAMILY, config_class=Uneven, read_config=read_config)
    monkeypatch.setitem(families.FAMILIES, "uneven", family)
    source = tmp_path / "toy"
    model, tensors = write_toy(source, num_hidden_layers=3), load_file(source / "model.safetensors")
    # Each query head gets a copy of the KV head that it shared, so the function stays the same.
    for name in (f"model.layers.1.self_attn.{part}_proj.weight" for part in "kv"):
        tensors[name] = tensors[name].view(2, 16, -1).repeat_interleave(3, 0).flatten(0, 1)
    save_file(tensors, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"model_type": "uneven"}))

    bundle = tank_export.build(source, tmp_path / "bundle", target="cpu", page_size=16)
    loaded, tokens = tank_runtime.load(bundle), seeded_tokens(30)
    assert [(pool.layers, pool.kv_heads) for pool in loaded.manifest.model.pools] == [((0, 2), 2), ((1,), 6)]
    np.testing.assert_allclose(loaded.logits(tokens), reference_logits(model, tokens), atol=1e-4)
    for token in loaded.generate([tokens], 4, ignore_eos=True)[0].token_ids:
        assert token == reference_logits(model, tokens)[-1].argmax()
        tokens.append(token)
    assert "Passed" in tank("verify", bundle)


def test_a_preset_with_the_flags_of_format_version_1(tmp_path):
    def read(architecture, flags):
        (tmp_path / "p.toml").write_text(TOY_PRESET.replace('"llama"', f'"{architecture}"\n{flags}'))
        return open_source(tmp_path / "p.toml")

    gemma = read("gemma3_text", f"qk_norm = true\npost_norms = true\nembedding_scale = {96**0.5}")
    assert type(gemma.config) is Gemma3 and gemma.config == read("gemma3_text", "").config
    added = read("llama", "qk_norm = true").tensors.keys() - read("llama", "").tensors.keys()
    assert added == {f"blk.{layer}.attn_{part}_norm.weight" for layer in (0, 1) for part in "qk"}
    with pytest.raises(SourceError, match="qk_norms is not a setting"):
        read("llama", "qk_norms = true")


def test_a_parameter_file_keeps_the_format_of_each_matrix(toy, tmp_path):
    options = {"quant": "fp6", "head_quant": "fp8", "keep_unquantized": "blk.1", "target": "cpu"}
    checkpoint = open_source(tank_export.convert(toy.folder, tmp_path / "mixed.irpa", **options))
    found = [checkpoint.weight_format(name) for name in ("blk.0.ffn_up", "blk.1.ffn_up", "output")]
    assert found == [SCHEMES["fp6"], WeightFormat("f32"), WeightFormat("fp8_fn", "row")]
    for form in (WeightFormat("fp5", "row"), WeightFormat("fp6", "row", activations="dynamic")):
        with pytest.raises(SourceError, match=r"blk\.0\.ffn_up cannot be stored"):
            dataclasses.replace(checkpoint, formats=checkpoint.formats | {"blk.0.ffn_up": form}).check("it")


def test_each_scheme_is_a_value_of_quant():
    assert OPTIONS["quant"].metavar == "{" + ",".join(["keep", "none", *SCHEMES]) + "}"


def test_two_versions_of_an_op_stand_side_by_side(monkeypatch):
    monkeypatch.setattr("sharktank_like.ops.base.OPS", dict(ops.OPS))

    @dataclasses.dataclass(frozen=True)
    class Twice(ops.TakeRows, name="take_rows", version=2):
        def reference(self, x, indices):
            return 2 * super().reference(x, indices)

    config, operands = (
        ops.TakeRows(1, "f32").to_json(),
        {"x": torch.ones(1, 1), "indices": torch.zeros(1).int()},
    )
    assert [ops.Op.from_json("take_rows", version, config)(**operands).item() for version in (1, 2)] == [1, 2]
    with pytest.raises(KeyError, match="later"):
        ops.Op.from_json("take_rows", 1, config.replace("{", '{"later":1,'))


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_plans_refuse_a_fourth_matrix_and_an_unknown_operand(target):
    op = ops.Linear(8, (8, 8, 8, 8), WeightFormat("f32"), "f32", "f32")
    if backend := backend_for(TARGETS[target]):
        with pytest.raises(CompileError, match="3 matrices in one op, not 4"):
            kernels_of([op], backend)
    assert Operands(op, {}).residual is None and not hasattr(Operands(op, {}), "residuel")
