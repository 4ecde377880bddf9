"""What cannot be built gives a short error that names the submodule and the line."""

import pytest
import torch
from torch import nn

import tank_export
from tank_runtime.errors import CompileError, OptionError


class Branches(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Eigenvalues(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x)


class Selects(nn.Module):
    def forward(self, x):
        return x[x > 0]


class Likelihood(nn.Module):
    def forward(self, x):
        return nn.functional.gaussian_nll_loss(x, x, x)


class Inverse(nn.Module):
    def forward(self, x):
        return torch.linalg.inv(x)


class Random(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (Branches, "a tensor's values"),
        (Eigenvalues, "eigh"),
        (Inverse, "linalg_inv"),
        (Selects, "size of its result"),
        (Likelihood, "nn.gaussian_nll_loss.*a tensor's values"),
        (Random, "random numbers"),
    ],
)
def test_the_error_names_the_submodule_and_the_line(tmp_path, capfd, layer, reason):
    module = nn.Sequential(nn.ReLU(), nn.Sequential(layer()))
    with pytest.raises(CompileError, match=reason) as raised:
        tank_export.build_module(module, (torch.randn(4, 4),), tmp_path / "bundle", target="cpu")
    message, line = str(raised.value), layer.forward.__code__.co_firstlineno + 1
    assert "Sequential.1.0" in message and f"test_module_errors.py:{line}" in message
    assert len(message + capfd.readouterr().err) < 600 and not list(tmp_path.iterdir())


class SecondSmallest(nn.Module):
    def forward(self, x):
        return torch.kthvalue(x, 2).values


def test_a_failure_inside_the_compiler_names_them_too(tmp_path):
    with pytest.raises(
        CompileError, match=r"iree-compile.*Sequential\.0, .*test_module_errors\.py:\d+"
    ) as raised:
        tank_export.build_module(
            nn.Sequential(SecondSmallest()), (torch.randn(4, 6),), tmp_path, target="cpu"
        )
    assert len(str(raised.value)) < 600


def test_a_module_that_is_training_is_refused_and_keeps_its_state(tmp_path):
    module = nn.Sequential(nn.BatchNorm1d(4))
    with pytest.raises(CompileError, match=r"Sequential\.0.*updates 0\..*eval"):
        tank_export.build_module(module, (torch.randn(4, 4),), tmp_path, target="cpu")
    assert module.training and module[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("args", "quant", "message"),
    [
        (torch.ones(2, 6), "keep", "must be a tuple"),
        ((torch.ones(2, 6),), "int3", "must be one of"),
        ((torch.ones(2, 6),), "int4", "32 inputs at a time"),
        ((torch.ones(2, 6),), "fp6", "weight has 6"),
        ((torch.zeros(2, 6),), "fp8-static", "all zeros"),
    ],
)
def test_bad_options(tmp_path, args, quant, message):
    with pytest.raises(OptionError, match=message):
        tank_export.build_module(nn.Linear(6, 3), args, tmp_path, quant=quant, target="cpu")
