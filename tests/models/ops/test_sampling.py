"""The distribution that sampling draws from. The kernel tests show that every body draws the same tokens."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from sharktank_like import ops

DRAWS, VOCAB = 8000, 24


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 6, 1), (1.5, 0, 0.7), (2, 12, 0.8)]
)
def test_draws_follow_the_distribution_of_transformers(temperature, top_k, top_p, varied):
    logits = torch.randn(1, VOCAB, generator=torch.Generator().manual_seed(1))
    scores = TemperatureLogitsWarper(float(temperature))(None, logits)
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or VOCAB)(None, scores))
    expected = DRAWS * scores.softmax(-1)[0]

    top_k_seed = torch.tensor([top_k, 7, 0, 0], dtype=torch.int32).repeat(DRAWS, 1)
    top_k_seed[:, 1 if varied == "seed" else 3] = torch.arange(DRAWS)
    temperature_top_p = torch.tensor([temperature, top_p], dtype=torch.float32).repeat(DRAWS, 1)
    tokens, logprobs = ops.Sample(VOCAB)(
        logits=logits.repeat(DRAWS, 1), temperature_top_p=temperature_top_p, top_k_seed=top_k_seed
    )
    counts, kept = torch.bincount(tokens, minlength=VOCAB), expected > 0
    assert counts[~kept].sum() == 0
    # Chi-square with at most 23 degrees of freedom exceeds 57 once in 10,000 times.
    assert ((counts - expected)[kept] ** 2 / expected[kept]).sum() < 57
    torch.testing.assert_close(logprobs, logits.log_softmax(-1)[0, tokens])


def test_scores_are_those_of_a_stable_sort():
    logits = (3 * torch.randn(6, 50, generator=torch.Generator().manual_seed(2))).round()
    tokens = torch.arange(6, dtype=torch.int32)
    best, scores = ops.Score(50)(logits=logits, tokens=tokens)
    wanted = logits.log_softmax(-1).sort(descending=True, stable=True)
    assert best.tolist() == wanted.indices[:, :20].tolist()
    torch.testing.assert_close(scores[:, 1:], wanted.values[:, :20])
    torch.testing.assert_close(scores[:, 0], logits.log_softmax(-1).diagonal())
