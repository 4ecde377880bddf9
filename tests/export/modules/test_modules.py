"""`build_module` and `load_module`, against eager torch."""

import copy
import json
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim

import tank_export
import tank_runtime
from sharktank_like import ops
from support import ROOT
from support.modules import TWO_AXES, Call, compiled
from tank_export.kernels.cpu import plans
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.cli import main
from tank_runtime.errors import BundleError, OptionError, RequestError

sys.path.insert(0, str(ROOT / "examples"))
import attention_block
import lora_layer
import mlp_stack


def error(result, wanted):
    assert result.shape == wanted.shape
    return float((torch.from_numpy(result).float() - wanted.detach()).norm() / wanted.detach().norm())


def rounded(x, quant, amax=None):
    """What a scheme makes of the rows of `x`, by ml_dtypes."""
    largest, dtype = (28, ml_dtypes.float6_e3m2fn) if quant == "fp6" else (448, ml_dtypes.float8_e4m3fn)
    scale = (x.abs().amax(-1, keepdim=True) if amax is None else amax) / largest
    scale = {"fp8-pow2": scale.log2().ceil().exp2(), "fp6": scale.half().float()}.get(quant, scale)
    codes = (x / scale).clamp(-largest, largest).numpy().astype(dtype)
    return torch.from_numpy(codes.astype(np.float32)) * scale


@torch.no_grad()
def emulated(module, x, quant, example=None):
    module, static = copy.deepcopy(module), quant == "fp8-static"
    for layer in (layer for layer in module.modules() if isinstance(layer, nn.Linear)):
        layer.weight.copy_(
            rounded(layer.weight.detach(), quant, layer.weight.abs().max() if static else None)
        )
        if quant not in ("fp8-weight", "fp6"):
            amax = 2 * example.abs().max() if static else None
            layer.register_forward_pre_hook(lambda _, args, amax=amax: rounded(args[0], quant, amax))
    return module(x)


def test_attention_block(tmp_path):
    module, args = attention_block.example(side=7, width=64, heads=4)
    results = compiled(tmp_path, module, args)(*(x.numpy() for x in args))
    for result, wanted in zip(results, module.float()(*(x.float() for x in args)), strict=True):
        assert result.dtype == np.float16 and error(result, wanted) < 3e-3
    program = (tmp_path / "model.mlir").read_text()
    assert program.count("call @tank.linear") == 9 and program.count("call @tank.dense_attention") == 2


def test_mlp_stack_and_the_module_stays_as_it_was(tmp_path):
    module, (x,) = mlp_stack.example(rows=40, width=32, layers=2)
    before, parameters = copy.deepcopy(module), list(module.parameters())
    result = compiled(tmp_path, module, (x,), quant="fp8-pow2")(x.numpy())
    assert error(result, emulated(module, x, "fp8-pow2")) < 1e-3 < error(result, module(x)) < 0.03
    assert repr(module) == repr(before) and list(map(id, parameters)) == list(map(id, module.parameters()))
    assert torch.equal(module(x), before(x)) and not any(vars(p) for p in parameters)


@pytest.mark.parametrize("quant", ["fp8", "fp8-static", "fp8-weight", "fp6"])
def test_schemes(tmp_path, quant):
    torch.manual_seed(0)
    module, example, x = nn.Linear(40, 19), torch.randn(5, 40), torch.randn(5, 40)
    x[0, 0] = 10 * example.abs().max()
    result = compiled(tmp_path, module, (example,), quant=quant)(x.numpy())
    assert error(result, emulated(module, x, quant, example)) < 1e-5


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    module, args = lora_layer.example(width=64, heads=4, kv_heads=2, inner=96)
    folder = tmp_path_factory.mktemp("lora")
    return module, compiled(folder, module, args, dynamic_shapes=lora_layer.DYNAMIC_SHAPES), folder


@pytest.mark.parametrize("shape", [(1, 1), (1, 2048), (64, 1), (3, 37)])
def test_lora_layer_at_any_size(lora, shape):
    x = torch.randn(*shape, 64, generator=torch.Generator().manual_seed(0))
    assert error(lora[1](x.numpy()), lora[0](x)) < 1e-5


def test_results_can_stay_on_the_device(lora):
    module, ours, _ = lora
    x = torch.randn(2, 5, 64)
    once = ours(*ours.to_device(x=x.numpy()))
    assert error(ours(once).numpy(), module(module(x))) < 1e-5 and error(once.numpy(), module(x)) < 1e-5


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([np.zeros((2, 5, 64))], "x must be float32, not float64"),
        ([np.zeros((2, 5, 63), np.float32)], r"x must be f32\[batch, tokens, 64\]"),
        ([np.zeros((5, 64), np.float32)], r"has the shape \[5, 64\]"),
        ([np.zeros((65, 5, 64), np.float32)], "batch must be from 1 to 64"),
        ([np.zeros((1, 0, 64), np.float32)], "tokens must be from 1 to 2048"),
        ([], "takes x, and got 0"),
    ],
)
def test_bad_inputs(lora, inputs, message):
    with pytest.raises(RequestError, match=message):
        lora[1](*inputs)


def test_inspect_and_load(lora, capsys):
    assert main(["inspect", str(lora[2])]) == 0 and "[batch, tokens, 64]" in capsys.readouterr().out
    assert main(["inspect", str(lora[2]), "--json"]) == 0
    described = json.loads(capsys.readouterr().out)
    assert {"name": "batch", "least": 1, "most": 64} in described["dynamic_sizes"]
    assert "query.lora_a.weight" in [tensor["name"] for tensor in described["tensors"]]
    with pytest.raises(BundleError, match="load_module"):
        tank_runtime.load(lora[2])


def test_portable_bodies(lora, tmp_path, monkeypatch):
    folder, x = shutil.copytree(lora[2], tmp_path / "copy"), torch.randn(3, 9, 64)
    monkeypatch.setenv("TANK_CPU", "portable")
    assert main(["compile", str(folder)]) == 0 and not read_manifest(folder).compiled.tuned
    assert error(tank_runtime.load_module(folder)(x.numpy()), lora[0](x)) < 1e-5


def test_an_op_without_kernels_runs_beside_those_with_them(lora, tmp_path, monkeypatch):
    folder, x = shutil.copytree(lora[2], tmp_path / "copy"), torch.randn(3, 9, 64)
    monkeypatch.delitem(plans.PLANS, ops.DenseAttention)
    assert main(["compile", str(folder)]) == 0 and b"linear_" in (folder / "model.vmfb").read_bytes()
    assert error(tank_runtime.load_module(folder)(x.numpy()), lora[0](x)) < 1e-5


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x, mask):
        heads = self.linear(x).unflatten(-1, (2, 16)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, mask).tanh()


@pytest.mark.parametrize(("target", "codes"), [("sm_90", "fp8_fn"), ("gfx942", "fp8_fnuz")])
def test_compiles_for_gpus(tmp_path, target, codes):
    args, tokens = (torch.randn(2, 9, 32).half(), torch.ones(9, 9, dtype=torch.bool)), Dim("tokens")
    shapes = ({1: tokens}, {0: tokens, 1: tokens})
    tank_export.build_module(Masked().half(), args, tmp_path, shapes, quant="fp8", target=target)
    manifest = read_manifest(tmp_path)
    assert manifest.compiled.target == target and manifest.parameters["linear.weight:qs"].dtype == codes
    assert all(name in (tmp_path / "model.vmfb").read_bytes() for name in (b"round_rows", b"attend"))
    with pytest.raises(OptionError, match="cannot use"):
        tank_export.compile(tmp_path, "gfx942" if target == "sm_90" else "sm_90")


class Mixed(nn.Module):
    """Torch's own layers, autocast, and the less usual kinds of argument, buffer and result."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv1d(16, 16, 3, padding=1), nn.BatchNorm1d(16), nn.Dropout())
        self.attention, self.head = nn.MultiheadAttention(16, 2, batch_first=True), nn.Linear(16, 5)
        self.register_buffer("kept", torch.arange(16) % 3 > 0)

    def forward(self, x, memory, padding, gain, shift):
        x = self.conv(x.transpose(1, 2)).transpose(1, 2) * self.kept
        x = self.attention(x, memory, memory, key_padding_mask=padding, need_weights=False)[0]
        x = F.scaled_dot_product_attention(x, memory[:1], memory[:1]) + x
        with torch.autocast("cpu", torch.bfloat16):
            narrow = self.head(x) * gain
        return {"x": x + shift, "narrow": narrow, "none": None, "flags": ~padding, "mean": x.mean()}


def test_other_layers_types_and_derived_sizes(tmp_path):
    def inputs(n):
        padding = torch.arange(2 * n) >= torch.tensor([[2 * n], [n]])
        return torch.randn(2, n, 16), torch.randn(2, 2 * n, 16), padding, torch.tensor(1.3).bfloat16()

    torch.manual_seed(0)
    module, n = Mixed().eval(), Dim("n", min=2, max=50)
    shapes = ({1: n}, {1: 2 * n}, {1: 2 * n}, None, None)
    ours = compiled(tmp_path, module, (*inputs(4), 0.5), dynamic_shapes=shapes)
    given = inputs(7)
    arrays, wanted = [*(x.numpy() for x in given[:3]), np.float32(1.3)], module(*given, 0.5)
    x, narrow, flags, mean = ours(*arrays)
    assert error(x, wanted["x"]) < 1e-5 and error(mean, wanted["mean"]) < 1e-4
    assert error(narrow, wanted["narrow"].float()) < 1e-2
    assert flags.dtype == bool and (flags == wanted["flags"].numpy()).all()
    with pytest.raises(RequestError, match=r"memory must be f32\[2, 2\*n, 16\].*n is 7"):
        ours(arrays[0], arrays[1][:, :12], *arrays[2:])


class EvenRows(nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] % 2 == 0 else x - 1


def test_what_the_trace_assumed_is_checked(tmp_path):
    ours = compiled(tmp_path, EvenRows(), (torch.zeros(4),), dynamic_shapes=({0: Dim.AUTO},))
    assert ours(np.zeros(6, np.float32)).tolist() == [1] * 6
    with pytest.raises(RequestError, match=r"exported for .*% 2.* is 5"):
        ours(np.zeros(5, np.float32))


@pytest.mark.thorough
def test_minilm(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        model, tokenizer = (
            transformers.AutoModel.from_pretrained(name),
            transformers.AutoTokenizer.from_pretrained(name),
        )
    except OSError:
        pytest.skip(f"{name} cannot be downloaded.")
    example = dict(tokenizer(["One text.", "And a longer one."], padding=True, return_tensors="pt"))
    axes = {0: Dim("batch"), 1: Dim("tokens", max=512)}
    ours = compiled(tmp_path, model, example, dynamic_shapes=dict.fromkeys(example, axes))
    for texts in (["Hi"], ["A cat sat.", "Compilers turn programs into other programs, " * 8, "Why?"]):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        arrays = {key: tensor.numpy() for key, tensor in batch.items()}
        for result, wanted in zip(ours(**arrays), model(**batch).values(), strict=True):
            assert error(result, wanted) < 1e-4
    with pytest.raises(RequestError, match="input_ids holds 30522"):
        ours(**arrays | {"input_ids": np.full_like(arrays["input_ids"], 30522)})


def test_torchs_attention_layers_with_two_dynamic_sizes(tmp_path):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
            self.attention = nn.MultiheadAttention(32, 4, batch_first=True)

        def forward(self, x):
            return self.layer(x), *self.attention(x, x, x)

    torch.manual_seed(0)
    module = Both().eval()
    ours = compiled(tmp_path, module, (torch.randn(3, 5, 32),), dynamic_shapes=TWO_AXES)
    for shape in [(3, 5), (7, 2), (1, 9), (4, 1), (6, 6)]:
        x = torch.randn(*shape, 32)
        assert max(map(error, ours(x.numpy()), module(x))) < 1e-5


def test_views_of_dynamic_sizes(tmp_path):
    def views(x):
        batch, tokens = x.shape[:2]
        shapes = [
            (-1, 32),
            (-1, 4, 8),
            (batch, -1, 8),
            (batch, -1),
            (-1,),
            (1, -1, 1, 16),
            (batch, tokens, 32),
        ]
        rows = (x - 1).view(batch * tokens, 32)
        return [(x + 1).view(shape) * 2 for shape in shapes] + [rows.view(batch, tokens, 2, 16) * 2]

    example = (torch.zeros(3, 5, 4, 8, dtype=torch.int32),)
    ours = compiled(tmp_path, Call(views), example, dynamic_shapes=TWO_AXES, verify=False)
    for batch, tokens in [(2, 7), (1, 3), (4, 1), (4, 4)]:
        x = torch.arange(batch * tokens * 32, dtype=torch.int32).view(batch, tokens, 4, 8)
        for result, wanted in zip(ours(x.numpy()), views(x), strict=True):
            np.testing.assert_array_equal(result, wanted, strict=True)
