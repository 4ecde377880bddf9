"""The end of a pass is computed only for the rows whose logits are wanted."""

import pytest
import torch

from sharktank_like import ops
from sharktank_like.model.eager import fresh_step
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.source import Source
from support.family_toys import write_family
from tank_export.lowering.direct import entry_points_of
from tank_export.lowering.graph import Value
from tank_export.lowering.narrowing import narrowed
from tank_export.trace.programs import language_program, only_entry_points

TOKENS, OUTPUTS = [5, 9, 2, 7, 7, 1, 30], torch.tensor([6, 2], dtype=torch.int32)


def traced(folder, family, name):
    write_family(folder, family)
    model = Transformer(open_source(Source(folder)))
    (entry,) = entry_points_of(only_entry_points(language_program(model, ()), [name]))
    return model, entry


def run(entry, model):
    """Returns the logits by the ops' references, and the rows of each linear and of the experts."""
    step, heights = fresh_step(model, TOKENS), []
    arguments = [step.rows, step.pages, OUTPUTS, *step.pools]
    if entry.name.endswith("lora"):
        width = sum((inputs + outputs) * max(n, 1) for _, inputs, outputs, n in model.lora_sites.values())
        arguments.append(torch.randn(2, 3, width, generator=torch.manual_seed(0)) / 10)
        step.rows[:, ops.batching.ADAPTER] = torch.arange(len(TOKENS)) // 4
    known = dict(zip(entry.arguments, [*arguments, 0], strict=True))
    for call in entry.calls:
        given = {name: call.operands[name] for name in (*call.op.inputs(), *call.op.scalars)}
        known |= {
            v: model.parameter(v.parameter) for v in given.values() if isinstance(v, Value) and v.parameter
        }
        given |= {"decode_rows": 0} if "decode_rows" in given else {}
        results = call.op(**{name: v if isinstance(v, int) else known[v] for name, v in given.items()})
        results = results if isinstance(results, tuple) else [results]
        known |= zip((call.operands[name] for name in call.op.outputs()), results, strict=True)
        if isinstance(call.op, ops.Linear | ops.Experts):
            heights.append(len(results[0]))
    return known[entry.results[0][0]], heights


@pytest.mark.parametrize("name", ["step", "step_lora"])
@pytest.mark.parametrize("family", ["qwen3", "gemma4_text", "qwen3_next"])
def test_the_last_layer_multiplies_only_the_outputs_after_its_attention(tmp_path, family, name):
    model, entry = traced(tmp_path, family, name)
    (wanted, before), (logits, after) = run(entry, model), run(narrowed(entry, lambda op: True), model)
    torch.testing.assert_close(logits, wanted)
    assert len(after) == len(before) and before[-2:] == [7, 2] and after[-4:] == [2] * 4


@pytest.mark.parametrize("has_kernel", [False, True])
def test_the_last_attention_knows_its_outputs_where_a_backend_can_use_that(tmp_path, has_kernel):
    _, entry = traced(tmp_path, "qwen3", "step")
    *earlier, last = (
        call.op for call in narrowed(entry, lambda op: has_kernel).calls if "cache" in call.operands
    )
    assert {type(op) for op in earlier} == {ops.Attention}
    assert isinstance(last, ops.TakenAttention if has_kernel else ops.Attention)


def test_layers_without_a_cache_of_their_own_compute_only_the_outputs(tmp_path):
    _, entry = traced(tmp_path, "gemma4_text", "step")
    calls = [call for call in narrowed(entry, lambda op: False).calls if isinstance(call.op, ops.Attention)]
    rows, _, outputs = (argument.shape[0] for argument in entry.arguments[:3])
    heights = {(call.op.writes_cache, call.operands["qkv"].shape[0]) for call in calls}
    assert heights == {(True, rows), (False, outputs)}


def test_a_pass_that_returns_its_streams_keeps_all_rows(tmp_path):
    _, entry = traced(tmp_path, "qwen3", "streams")
    assert narrowed(entry, lambda op: True) is entry
