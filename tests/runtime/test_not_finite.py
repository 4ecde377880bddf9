"""No call returns NaN or infinity: each raises an error that says where to look."""

import shutil

import numpy as np
import pytest

import tank_runtime
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.bundle.pooling import Pooling
from tank_runtime.embedding import finish_vectors
from tank_runtime.engine import Request
from tank_runtime.errors import NumericError
from tank_runtime.verify.parameters import raw_parameters
from tank_runtime.verify.quality import measure_quality

CALLS = {
    "logits": lambda model: model.logits([1, 5, 6]),
    "prefill": lambda model: model.prefill([[1, 5]], [2], [[1]], model.new_cache(2)),
    "decode": lambda model: model.decode([[5]], [1], [0], [[1]], model.new_cache(2)),
    "generate": lambda model: model.generate([1, 5], 2),
    "sample": lambda model: model.generate([1, 5], 2, 1.0, top_k=3, min_p=0.5, repetition_penalty=1.1),
    "logprobs": lambda model: model.generate([1, 5], 2, logprobs=2, choice=["a", "b"]),
    "many logprobs": lambda model: model.generate([1, 5], 2, logprobs=21, choice=["a", "b"]),
    "stream": lambda model: list(model.stream([1, 5], 2)),
    "score": lambda model: model.score([1, 5, 6]),
    "many scores": lambda model: model.score([1, 5, 6], logprobs=21),
}


def damaged(bundle, folder, name, index, value):
    """The model with one element of one parameter changed."""
    copy = shutil.copytree(bundle, folder / "bundle")
    raw = raw_parameters(copy, read_manifest(copy))[name]
    data = (copy / "params.irpa").read_bytes()
    at = data.index(raw.tobytes()) + 4 * index
    with (copy / "params.irpa").open("r+b") as file:
        file.seek(at)
        file.write(np.float32(value).tobytes())
    return tank_runtime.load(copy, check=False)


@pytest.mark.parametrize("call", CALLS)
def test_one_logit_that_is_nan_raises(toy_bundle, tmp_path, call):
    model = damaged(toy_bundle(), tmp_path, "output.weight", 96 * 7, np.nan)
    with pytest.raises(NumericError, match=r"logits at position \d are not finite.*tank verify"):
        CALLS[call](model)


@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_infinite_logits_raise(toy_bundle, tmp_path, value):
    with pytest.raises(NumericError):
        damaged(toy_bundle(), tmp_path, "output.weight", 0, value).logits([1])


def test_a_token_that_gives_nan_fails_only_its_own_request(toy_bundle, tmp_path):
    model = damaged(toy_bundle(), tmp_path, "token_embd.weight", 96 * 9, np.nan)
    for call in (model.logits, model.score, lambda tokens: model.embed_ids([tokens])):
        with pytest.raises(NumericError, match="not finite"):
            call([1, 5, 9, 6] * 5)
    # These share a step with a bad prompt, and get the pages that the calls above left full of NaN.
    prompts, engine = [[1, 5], [1, 9, 9], [1, 6, 7]], model.engine
    engine.add(*(generations := [engine.prepare(Request(prompt, 2)) for prompt in prompts]))
    engine.run_until(lambda: not engine.busy)
    alone = tank_runtime.load(toy_bundle()).generate(prompts[::2], 2)
    assert [each.token_ids for each in generations] == [alone[0].token_ids, [], alone[1].token_ids]
    assert isinstance(generations[1].error, NumericError)


def test_a_large_embedding_is_normalized_and_an_infinite_one_refused():
    pooling = Pooling(normalize=True)
    np.testing.assert_allclose(finish_vectors(np.float32([[3e30, 4e30]]), pooling), [[0.6, 0.8]])
    with pytest.raises(NumericError):
        finish_vectors(np.float32([[np.inf, 1]]), pooling)


def test_a_perplexity_beyond_any_float_raises():
    with pytest.raises(NumericError, match="1e\\+03 nats"):
        measure_quality(lambda window: np.float32([[1000, 0]] * 2), None, [[0, 1]], int)
