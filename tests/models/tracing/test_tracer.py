"""A trace, once it is folded into ops, computes what the code does at any number of rows."""

import pytest
import torch
import torch.nn.functional as F

from sharktank_like.ops import PlainTorch
from sharktank_like.tracing.folding import fold_plain
from sharktank_like.tracing.graph import Sizes
from sharktank_like.tracing.tracer import TraceError, Tracer


def writes_through_views(x):
    y = x * 2
    early = y[:, :4]
    y.view(-1, 2, 4).transpose(1, 2)[:, 1] += 1
    y[:, 6] = x[:, 0]
    y[:, 2:3].zero_()
    return torch.cat([early, y], 1)


def writes_to_a_copy(x):
    y = x + 1
    y.T.contiguous().mul_(3)
    y.clone().relu_()
    return y


def routes(x):
    weights, chosen = x.softmax(-1).topk(3)
    return torch.cat([weights, chosen, x.scatter(1, chosen, -1.0), x.topk(2, largest=False)[0]], 1)


CASES = {
    "views": writes_through_views,
    "copy": writes_to_a_copy,
    "router": routes,
    "many experts": lambda x: (x @ torch.linspace(-1, 1, 8 * 384).sin().view(8, 384)).round().topk(4)[0],
    "norm": lambda x: F.layer_norm(x.view(-1, 2, 4), (4,), torch.arange(4.0), torch.ones(4)).flatten(1),
    "chunks": lambda x: F.silu(x.chunk(3, 1)[0]) * x.unbind(1)[7][:, None],
    "across rows": lambda x: (x @ x.T).softmax(1) @ x + torch.arange(len(x), device=x.device)[:, None],
    "constant on its device": lambda x: x * torch.tensor([2.5], device=x.device) + x.new_ones(len(x), 1),
    "masks": lambda x: x.masked_fill(x > 0.1, -torch.inf).exp(),
}


def folded(function):
    tracer = Tracer(sizes := Sizes())
    x = tracer.input("x", (sizes["rows"], 8), torch.float32)
    with tracer:
        result = function(x)
    (_, node), _ = fold_plain(tracer.nodes, [tracer.ref(result)], sizes)
    return node.target


@pytest.mark.parametrize("name", CASES)
def test_the_op_equals_the_code(name):
    op = PlainTorch.from_json("plain_torch", 1, folded(CASES[name]).to_json())
    for rows in (2, 5):
        x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(rows))
        torch.testing.assert_close(op(x0=x), CASES[name](x))


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x if x.sum() > 0 else -x, "branches"),
        (lambda x: x[x > 0], "takes a size"),
        (lambda x: x + torch.rand_like(x), "random"),
        (lambda x: x.add_(1), "writes into"),
        (lambda x: torch.zeros(8).add_(x[0]), "writes into"),
        (lambda x: x @ torch.ones(8, 10**4), "Store that as a weight"),
    ],
)
def test_what_a_program_cannot_do_is_refused(function, named):
    with pytest.raises(TraceError, match=named):
        folded(function)


def test_code_from_a_file_cannot_read_other_files(tmp_path):
    op = folded(torch.relu)
    code = (
        f'{{"inputs": ["float32"], "calls": [["from_file.default", ["{tmp_path}/x"], {{}}]], "outputs": [1]}}'
    )
    with pytest.raises(ValueError, match="side effects"):
        PlainTorch(op.takes, op.gives, code)(x0=torch.ones(2, 8))
