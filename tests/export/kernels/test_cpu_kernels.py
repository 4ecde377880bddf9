"""The C kernels, inside a VMFB, against each op's reference."""

import iree.runtime as rt
import numpy as np
import pytest
import torch

from sharktank_like import ops
from sharktank_like.tensors import DTYPES, TensorType
from support.op_checks import assert_attends_as_torch, assert_matches, assert_overflow_spoils_its_row_alone
from tank_export.compiler import compile_entry_points, describe_build
from tank_export.kernels.cpu.backend import CpuBackend
from tank_export.selftest import cases
from tank_export.selftest.indexer_cases import indexer_batches, indexer_operands, indexer_ops
from tank_export.selftest.recording import entry_point
from tank_export.targets import TARGETS
from tank_runtime.device.program import Program
from tank_runtime.machine.cpu_levels import LEVELS

LINEARS = cases.with_int8_inputs(cases.linear_ops()) | {"fnuz": cases.linear_ops("fp8_fnuz")["fp8-static"]}
ATTENTIONS = cases.attention_ops() | {"fnuz": cases.attention_ops("fp8_fnuz")["32"]}
SMALL = cases.small_ops()
SAMPLE = ops.Sample(5003)
EXPERTS = cases.expert_ops(int8_inputs=True) | {"wide mxfp4": cases.expert_ops()["mxfp4"]}
INDEXERS = indexer_ops()
NETS = cases.recurrent_ops()
ALL = [
    *INDEXERS.values(),
    *NETS.values(),
    *EXPERTS.values(),
    *LINEARS.values(),
    *ATTENTIONS.values(),
    *cases.DENSE_OPS.values(),
    *cases.TEXT_OPS.values(),
    *SMALL.values(),
    SAMPLE,
]


#: Beside the levels with VNNI and with narrow vectors, this one has little code of its own.
AVX512 = pytest.param("avx512", marks=[pytest.mark.thorough] if LEVELS["avx512-vnni"].runs_here else [])


@pytest.fixture(scope="module", params=["avx2", "avx2-vnni", AVX512, "avx512-vnni"])
def run(request, tmp_path_factory):
    level, cpu = LEVELS[request.param], TARGETS["cpu"]
    if not level.runs_here:
        pytest.skip(f"This CPU has no {request.param}.")
    vmfb = tmp_path_factory.mktemp("kernels") / "kernels.vmfb"
    compile_entry_points(
        [entry_point(f"case{i}", op) for i, op in enumerate(ALL)], CpuBackend(level), cpu, vmfb
    )
    program = Program(vmfb, describe_build(cpu, tuned=True), rt.ParameterIndex())

    def upload(tensor):
        raw = tensor.contiguous().flatten().view(torch.uint8).numpy().view(f"u{tensor.itemsize}")
        return program.device.upload(raw.reshape(tensor.shape), TensorType.of(tensor).dtype)

    def call(op, operands):
        views = {name: upload(operands[name]) for name in op.inputs()}
        results = program.run(
            f"case{ALL.index(op)}", *views.values(), *(operands[name] for name in op.scalars)
        )
        views |= dict(zip([name for name in op.outputs() if name not in views], results, strict=True))
        raw = {
            name: program.device.download(views[name], np.dtype(f"i{t.itemsize}"))
            for name, t in op.outputs().items()
        }
        return {name: torch.from_numpy(raw[name]).view(DTYPES[t.dtype]) for name, t in op.outputs().items()}

    return call


@pytest.mark.parametrize("name", LINEARS)
def test_linear(run, name):
    op = LINEARS[name]
    for rows in (1, 2, 3, 8, 11, 23, 33, 150):
        operands = cases.operands_for(op, rows)
        assert_matches(run(op, operands), cases.expected(op, operands), cases.tolerance(op))


@pytest.mark.parametrize("name", EXPERTS)
def test_experts(run, name):
    op = EXPERTS[name]
    for rows in (1, 3, 40, 150):
        operands = cases.expert_operands(op, rows)
        assert_matches(run(op, operands), cases.expected(op, operands), cases.tolerance(op))
    operands["logits"][1, 2], operands["logits"][2] = torch.nan, torch.nan
    assert run(op, operands)["out"][:4].isfinite().any(1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("name", INDEXERS)
def test_indexer(run, name):
    op = INDEXERS[name]
    for batch in indexer_batches(op):
        operands = indexer_operands(op, batch)
        assert_matches(run(op, operands), cases.expected(op, operands), 0)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(run, name):
    op = ATTENTIONS[name]
    for batch in cases.BATCHES:
        operands = cases.attention_operands(op, batch)
        assert_matches(run(op, operands), cases.expected(op, operands), cases.tolerance(op))


def test_what_an_f16_cache_cannot_hold_is_not_clamped(run):
    assert_overflow_spoils_its_row_alone(run, ATTENTIONS["64"])


@pytest.mark.parametrize("name", NETS)
def test_recurrent_layers(run, name):
    op = NETS[name]
    for batch in cases.BATCHES:
        operands = cases.recurrent_operands(op, batch)
        assert_matches(run(op, operands), cases.expected(op, operands), cases.tolerance(op))


@pytest.mark.parametrize("name", cases.TEXT_OPS)
def test_text_attention(run, name):
    operands = cases.text_operands(op := cases.TEXT_OPS[name])
    assert_matches(run(op, operands), cases.expected(op, operands), cases.tolerance(op))


@pytest.mark.parametrize("name", cases.DENSE_OPS)
def test_dense_attention(run, name):
    op = cases.DENSE_OPS[name]
    for sizes in cases.DENSE_SIZES:
        operands = cases.dense_operands(op, *sizes)
        assert_attends_as_torch(op, operands, run(op, operands)["out"])
        assert_attends_as_torch(op, operands, op(**operands))


@pytest.mark.parametrize("name", SMALL)
def test_small_ops(run, name):
    op = SMALL[name]
    operands = cases.operands_for(op, 9)
    assert_matches(run(op, operands), cases.expected(op, operands), cases.tolerance(op))


def test_sampling_draws_the_tokens_of_the_reference(run):
    operands = cases.sample_operands(SAMPLE.vocab_size)
    assert_matches(run(SAMPLE, operands), cases.expected(SAMPLE, operands), 1e-5)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_a_valid_token_and_a_telling_logprob(run, bad):
    operands = cases.sample_operands(SAMPLE.vocab_size)
    operands["logits"][:12, 100] = bad
    operands["logits"][12:] = -bad
    results = run(SAMPLE, operands)
    assert ((results["tokens"] >= 0) & (results["tokens"] < SAMPLE.vocab_size)).all()
    assert not results["logprobs"].isfinite().any()
