"""The Triton kernels against each op's reference: on a GPU if there is one, else in Triton's interpreter.

The interpreter must be chosen before Triton is imported, so test_gpu_kernels.py runs this file in a process
of its own. On a GPU machine: `pytest tests/export/kernels/gpu_kernel_checks.py`.
"""

import os

import pytest
import torch

from sharktank_like.formats import WeightFormat
from sharktank_like.tensors import DTYPES
from support.op_checks import assert_attends_as_torch, assert_matches, assert_overflow_spoils_its_row_alone
from tank_export.selftest import cases
from tank_export.selftest.indexer_cases import indexer_batches, indexer_operands, indexer_ops

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    import support.gpu_stand_in.quick_interpreter  # noqa: F401

from sharktank_like import ops  # noqa: E402
from tank_export.kernels.gpu.backend import GpuBackend  # noqa: E402
from tank_export.kernels.gpu.direct import DirectRecorder  # noqa: E402
from tank_export.kernels.gpu.tiles import Tiles, attention_key, linear_key  # noqa: E402
from tank_export.targets import find_target  # noqa: E402

# The interpreter has no bf16 arithmetic and rounds to fp8 wrongly. sm_80 converts fp8 by hand.
TARGET = find_target("auto" if ON_GPU else "sm_80")
HALF, FP8 = "bf16" if ON_GPU else "f16", TARGET.fp8[0]
LINEARS, ATTENTIONS, SMALL = cases.linear_ops(FP8, HALF), cases.attention_ops(FP8, HALF), cases.small_ops(FP8)
EXPERTS = cases.expert_ops(FP8, HALF)


def run(op, operands, table=None):
    placed = {
        k: v.clone().to("cuda" if ON_GPU else "cpu") if torch.is_tensor(v) else v for k, v in operands.items()
    }
    recorder = DirectRecorder(GpuBackend(TARGET, Tiles(TARGET, table)), op, placed)
    recorder.run()
    return recorder.outputs


def linear_rows(name):
    """Looking codes up is slow in the interpreter, and the same for any number of rows."""
    if ON_GPU:
        return [1, 2, 3, 8, 9, 20, 33, 70, 130, 260]
    if name in ("iq1_m", "iq2_xs", "iq3_xxs", "nf4"):
        return [1, 3]
    return [1, 2, 3, 33, 70, 260] if name in ("f32", "fp8", "fp8-blocks", "fp6", "int4") else [1, 2, 3, 260]


@pytest.mark.parametrize(("name", "rows"), [(name, rows) for name in LINEARS for rows in linear_rows(name)])
def test_linear(name, rows):
    op = LINEARS[name]
    operands = cases.operands_for(op, rows)
    wanted = cases.expected(op.with_wide_inputs(), {k: v for k, v in operands.items() if k != "input_scale"})
    assert_matches(
        run(op, operands),
        wanted if rows <= Tiles(TARGET).wide_rows(op) else cases.expected(op, operands),
        cases.tolerance(op),
    )


@pytest.mark.parametrize("name", ["fp8", "fp8-blocks", "fp8-weight", "fp6"])
def test_linear_split_along_k(name):
    op = LINEARS[name]
    operands = cases.operands_for(op, 11)
    table = {linear_key(op, TARGET, 16): {"BM": 16, "BN": 32, "BK": 64, "SPLITS": 4}}
    assert_matches(run(op, operands, table), cases.expected(op, operands), cases.tolerance(op))


@pytest.mark.skipif(not ON_GPU, reason="It looks for races.")
@pytest.mark.parametrize("rows", [16, 64, 200])
@pytest.mark.parametrize("form", [cases.groups("int4", 128), cases.groups("q6_k"), cases.groups("mxfp4")])
def test_a_linear_with_more_programs_than_processors(form, rows):
    op = ops.Linear(4096, (6144,), form, HALF, HALF)
    operands = {name: tensor.cuda() for name, tensor in cases.operands_for(op, rows).items()}
    for _ in range(5):
        assert_matches(run(op, operands), cases.expected(op, operands), cases.tolerance(op))


@pytest.mark.parametrize("rows", [1, 3, 20, 33, 260] if ON_GPU else [1, 20])
@pytest.mark.parametrize("name", [name for name in EXPERTS if ON_GPU or name != "codebook"])
def test_experts(name, rows):
    op = EXPERTS[name]
    operands = cases.expert_operands(op, rows)
    wanted = cases.expected(op.with_wide_inputs() if rows == 1 else op, operands)
    assert_matches(run(op, operands), wanted, cases.tolerance(op))


@pytest.mark.parametrize("name", ["f32", "fp8"])
def test_a_router_logit_that_is_nan_spoils_its_row_alone(name):
    operands = cases.expert_operands(EXPERTS[name], 3)
    operands["logits"][1, 2], operands["logits"][2] = torch.nan, torch.nan
    assert run(EXPERTS[name], operands)["out"].isfinite().any(1).tolist() == [True, False, False]


@pytest.mark.skipif(not ON_GPU, reason="It takes 7 GB.")
@pytest.mark.parametrize("rows", [1, 9])
def test_the_last_expert_of_stacks_too_large_for_32_bit_offsets(rows):
    wide = WeightFormat(FP8, "row")
    op = ops.Experts(4096, 4096, ops.Routing(132, 2), (wide,) * 3, HALF, cases.NORM, "silu")
    operands = {}
    for name, kind in op.inputs().items():
        values = torch.randn(kind.sizes({"rows": rows}), device="cuda", dtype=torch.bfloat16)
        operands[name] = (values / 64 if "scale" in name else values).to(DTYPES[kind.dtype])
    operands["logits"][:, -1] = 4
    assert_matches(run(op, operands), cases.expected(op, operands), cases.tolerance(op))


def attention_batches(name):
    """Wide heads are slow in the interpreter, and so is sparse attention's program for each row."""
    if ON_GPU:
        return [*cases.BATCHES, cases.LONG_BATCH, cases.RUNS_BATCH]
    few = dict.fromkeys(("256", "256 in fp8", "512", "latent 512", "latent in fp8"), ("decode", "mixed"))
    runs = dict.fromkeys(("24", "in parts", "only reading", "32", "80"), (*cases.BATCHES, cases.RUNS_BATCH))
    return (few | runs | {"sparse": ["mixed"], "sparse 512": []}).get(name, cases.BATCHES)


@pytest.mark.parametrize(
    ("name", "batch"), [(n, batch) for n in ATTENTIONS for batch in attention_batches(n)]
)
def test_attention(name, batch):
    op = ATTENTIONS[name]
    operands = cases.attention_operands(op, batch)
    # The interpreter is slow, so it gets fewer splits.
    plain = ON_GPU or isinstance(op, ops.LatentAttention)
    table = {} if plain else {attention_key(op, "decode"): {"BN": 64, "PROGRAMS": 6}}
    # Queries are rounded to the cache's type for the tensor cores.
    assert_matches(run(op, operands, table), cases.expected(op, operands), 2 * cases.tolerance(op))


@pytest.mark.parametrize("batch", ["mixed", cases.PROMPT_BATCH])
@pytest.mark.parametrize("name", ["24", "only reading"])
def test_attention_of_which_some_rows_are_taken(name, batch):
    op, operands = ops.TakenAttention(ATTENTIONS[name]), cases.taken_operands(ATTENTIONS[name], batch)
    table = {} if ON_GPU else {attention_key(op.attention, "decode"): {"BN": 64, "PROGRAMS": 6}}
    assert_matches(run(op, operands, table), cases.expected(op, operands), 2 * cases.tolerance(op))


@pytest.mark.parametrize("name", indexer_ops())
def test_indexer(name):
    op = indexer_ops(FP8, HALF)[name]
    for batch in indexer_batches(op) if ON_GPU else ["decode"]:
        operands = indexer_operands(op, batch)
        assert_matches(run(op, operands), cases.expected(op, operands), 0)


def test_what_an_f16_cache_cannot_hold_is_not_clamped():
    assert_overflow_spoils_its_row_alone(run, ATTENTIONS["64"])


@pytest.mark.parametrize("batch", cases.BATCHES if ON_GPU else ["decode", "mixed", "proposals"])
@pytest.mark.parametrize("name", cases.recurrent_ops())
def test_recurrent_layers(name, batch):
    op = cases.recurrent_ops(HALF)[name]
    operands = cases.recurrent_operands(op, batch)
    assert_matches(run(op, operands), cases.expected(op, operands), cases.tolerance(op))


@pytest.mark.parametrize("sizes", cases.DENSE_SIZES)
@pytest.mark.parametrize("name", cases.DENSE_OPS)
def test_dense_attention(name, sizes):
    op = cases.DENSE_OPS[name]
    operands = cases.dense_operands(op, *sizes)
    assert_attends_as_torch(op, operands, run(op, operands)["out"])


@pytest.mark.parametrize("name", cases.TEXT_OPS)
def test_text_attention(name):
    operands = cases.text_operands(op := cases.TEXT_OPS[name])
    assert_matches(run(op, operands), cases.expected(op, operands), cases.tolerance(op))


@pytest.mark.parametrize("name", SMALL)
def test_small_ops(name):
    op = SMALL[name]
    operands = cases.operands_for(op, 9)
    assert_matches(run(op, operands), cases.expected(op, operands), cases.tolerance(op))


@pytest.mark.parametrize("vocab_size", [320, 9001])
def test_sampling_draws_the_tokens_of_the_reference(vocab_size):
    op = ops.Sample(vocab_size)
    operands = {
        name: tensor[: None if ON_GPU else 8] for name, tensor in cases.sample_operands(vocab_size).items()
    }
    assert_matches(run(op, operands), cases.expected(op, operands), 1e-5)


@pytest.mark.parametrize("vocab_size", [24, 9001, 128256 if ON_GPU else 20000])
def test_scores_when_the_best_tokens_share_a_lane(vocab_size):
    op = ops.Score(vocab_size)
    operands = cases.operands_for(op, 3)
    operands["logits"][0, 1::4096] = 30.0
    operands["logits"][1] = 0.0
    assert_matches(run(op, operands), cases.expected(op, operands), 1e-5)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_a_valid_token_and_a_telling_logprob(bad):
    operands = {name: tensor[:10] for name, tensor in cases.sample_operands(320).items()}
    operands["logits"][:5, 100] = bad
    operands["logits"][5:] = -bad
    results = run(ops.Sample(320), operands)
    assert ((results["tokens"] >= 0) & (results["tokens"] < 320)).all()
    assert not results["logprobs"].isfinite().any()
