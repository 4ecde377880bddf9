"""Plain torch in a compiled step: a family from another package, and models from transformers."""

import dataclasses
import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sharktank_like as tank_models
import tank_export
import tank_runtime
from benchmarks.any_model import sweep
from benchmarks.any_model.toys import toy_model
from sharktank_like import ops
from sharktank_like.families import registry
from support import ROOT
from support.adapters import write_adapter
from support.references import TOKENS, greedy, ours
from support.servers import serving
from support.toys import edit_config, write_tokenizer
from tank_export.compiler import compile_to_bytes, parse
from tank_export.kernels import backend_for
from tank_export.kernels.cpu import plans
from tank_export.lowering.graph import read_entry_points
from tank_export.targets import find_target
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.device.weights import load_program
from tank_runtime.errors import CompileError, OptionError, SourceError

EXAMPLE = ROOT / "examples/gated_llama"


@pytest.fixture(autouse=True)
def no_families_stay_registered():
    yield
    registry.REGISTERED.clear()
    sys.modules.pop("gated_llama", None)


def gated_toy(toy, folder):
    """Saves the toy with gates, and returns transformers' model with hooks that apply them."""
    shutil.copytree(toy.folder, folder)
    model, tensors = (
        transformers.LlamaForCausalLM.from_pretrained(folder),
        load_file(folder / "model.safetensors"),
    )
    for i, layer in enumerate(model.model.layers):
        gate = 0.2 * torch.randn(96, 96, generator=torch.Generator().manual_seed(i))
        tensors[f"model.layers.{i}.self_attn.gate_proj.weight"] = gate
        layer.self_attn.register_forward_hook(
            lambda _, args, kwargs, out, gate=gate: (
                out[0] * torch.sigmoid(kwargs["hidden_states"] @ gate.T),
                None,
            ),
            with_kwargs=True,
        )
    save_file(tensors, folder / "gated.safetensors")
    (folder / "gated.safetensors").replace(folder / "model.safetensors")
    edit_config(folder, model_type="gated_llama", architectures=["GatedLlamaForCausalLM"])
    return model


def test_the_example_is_installed_built_verified_and_served(toy, tmp_path, tank, monkeypatch):
    assert sum(len(file.read_text().splitlines()) for file in EXAMPLE.glob("*.*")) < 60
    model, bundle = gated_toy(toy, tmp_path / "toy"), tmp_path / "bundle"
    assert "unknown architecture 'gated_llama'" in tank("build", tmp_path / "toy", "-o", bundle, status=2)
    install = ["pip", "install", "-q", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run(
        [sys.executable, "-m", *install, shutil.copytree(EXAMPLE, tmp_path / "package")], check=True
    )
    monkeypatch.syspath_prepend(tmp_path / "site")

    tank("build", tmp_path / "toy", "-o", bundle, "--target", "cpu", "--page-size", 16)
    tank("verify", bundle, "--against", tmp_path / "toy")
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0]
    np.testing.assert_allclose(tank_runtime.load(bundle).logits(TOKENS), expected, atol=1e-4)
    # The server's process cannot import the package.
    with serving(bundle) as server:
        body = {"prompt": TOKENS, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
        text = json.loads(server.ask("/v1/completions", body)[1])["choices"][0]["text"]
    assert text == tank_runtime.load_tokenizer(bundle).decode(greedy(model, TOKENS, 6))

    # Only the plain torch is compiled for GPUs, as other tests compile the kernels around it.
    (step,) = (
        each for each in read_entry_points(parse(bundle / "model.mlir").operation) if each.name == "step"
    )
    call = next(call for call in step.calls if isinstance(call.op, ops.PlainTorch))
    alone = dataclasses.replace(
        step, calls=[call], results=[(call.operands["y0"], call.operands["y0"].shape)]
    )
    for name, code in (("sm_90", b".entry op"), ("gfx942", b"amdhsa.kernels")):
        assert code in compile_to_bytes([alone], backend_for(find_target(name)), find_target(name))


@dataclasses.dataclass(frozen=True)
class Wave(tank_models.Op, name="test_wave"):
    width: int

    def inputs(self):
        return {"x": tank_models.TensorType((tank_models.ROWS, self.width), "f32")}

    def outputs(self):
        return {"out": self.inputs()["x"]}

    def reference(self, x):
        return x + torch.sin(1000 * x.round())


def with_sublayer(toy, folder, function):
    """Registers a Llama whose blocks end in `function(step, x)`, and saves the toy as one."""

    class Last(tank_models.Sublayer):
        def __call__(self, model, step, x):
            return function(step, x)

    class Changed(tank_models.Llama):
        def block(self, layer):
            return *super().block(layer), Last()

    tank_models.register_family("changed", tank_models.LLAMA.variant("LlamaForCausalLM", Changed))
    edit_config(shutil.copytree(toy.folder, folder), model_type="changed")
    return folder


def test_ops_without_kernels_are_compiled_and_keep_the_cache_in_place(toy, tmp_path, monkeypatch):
    def last(step, x):
        return Wave(96)(x=x * torch.linspace(0.5, 1, 96)) + step.rows[:, tank_models.POSITION, None] / 50

    folder = with_sublayer(toy, tmp_path / "toy", last)
    monkeypatch.delitem(plans.PLANS, ops.Attention)
    bundle = tank_export.build(folder, tmp_path / "bundle", target="cpu", page_size=16, entry_points="step")
    # A copy of the pool would need room in the workspace.
    program, page = load_program(bundle, manifest := read_manifest(bundle)), manifest.model.tensors[0][0]
    small, large = (program.call("step.workspace", 3, 5, 9, 3, n, page, 0).get_variant(0) for n in (10, 9999))
    assert small == large
    got = sweep.bundle_logits(bundle, np.array([TOKENS] * 3))
    for each in got:
        np.testing.assert_allclose(each, ours(folder)[: len(each)], atol=1e-4)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda step, x: x if x.sum() > 0 else -x, r"test_any_model.py:\d+ \(`.*`\): it branches"),
        (lambda step, x: x * (len(x) - 1), "computes with the number of rows"),
        (lambda step, x: x.half(), r"x must be f32\[rows, 96\], not torch.float16"),
        (lambda step, x: step.pools[0].add_(1), "Only an op can keep state"),
    ],
)
def test_an_author_is_told_what_cannot_be_traced(toy, tmp_path, function, named):
    with pytest.raises(CompileError, match=named):
        tank_export.export(with_sublayer(toy, tmp_path / "toy", function), tmp_path / "bundle", target="cpu")


def test_registering_and_finding_families(toy, tmp_path):
    with pytest.raises(OptionError, match="tank has a family for 'llama'"):
        tank_models.register_family("llama", tank_models.LLAMA)
    tank_export.convert(with_sublayer(toy, tmp_path / "toy", lambda step, x: -x), tmp_path / "toy.irpa")
    torch.testing.assert_close(ours(tmp_path / "toy.irpa"), ours(tmp_path / "toy"))
    registry.REGISTERED.clear()
    with pytest.raises(SourceError, match=r"'changed'\. Install the package"):
        ours(tmp_path / "toy.irpa")


def test_a_model_from_transformers_batches_shares_prefixes_and_takes_adapters(tmp_path, tank):
    model, folder, bundle = toy_model("gpt2", vocab_size=320), tmp_path / "toy", tmp_path / "bundle"
    model.save_pretrained(folder)
    write_tokenizer(folder)
    adapter = write_adapter(
        model, tmp_path / "lora", r=4, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True
    )
    tank("build", folder, "-o", bundle, "--target", "cpu", "--page-size", 16)
    tank("verify", bundle)
    compiled = tank_runtime.load(bundle, adapters={"lora": adapter.folder})
    np.testing.assert_allclose(compiled.logits(TOKENS, "lora"), adapter.logits, atol=1e-4)
    staged = tank_runtime.load(bundle, devices=["cpu", "cpu"], layer_split=[1, 3])
    np.testing.assert_allclose(staged.logits(TOKENS), compiled.logits(TOKENS), atol=1e-5)
    for prompts in ([TOKENS, TOKENS[:7]], [TOKENS[:35], TOKENS[3:]]):
        results = compiled.generate(prompts, 5, ignore_eos=True)
        assert [each.token_ids for each in results] == [greedy(model, prompt, 5) for prompt in prompts]
    # Only the prompt of 35 tokens starts with whole pages of an earlier one.
    assert compiled.engine.scheduler.cached_tokens == 32


@pytest.mark.parametrize("model_type", ["gemma2", "olmoe", *random.Random(0).sample(sweep.TYPES, 3)])
def test_a_slice_of_the_sweep(model_type, tmp_path):
    outcome, detail = sweep.try_type(model_type, tmp_path)
    assert outcome == "equal" or (outcome == "refused" and model_type not in ("gemma2", "olmoe")), detail


def test_gpt2_gives_the_tokens_of_transformers(tank, tmp_path, monkeypatch):
    name, prompt = "openai-community/gpt2", "The history of the compiler begins with"
    try:
        model, tokenizer = (
            transformers.GPT2LMHeadModel.from_pretrained(name),
            transformers.AutoTokenizer.from_pretrained(name),
        )
    except OSError:
        pytest.skip(f"{name} cannot be downloaded.")
    monkeypatch.setenv("TANK_CACHE", str(tmp_path))
    text = tank("generate", name, "--prompt", prompt, "--max-tokens", 24, "--target", "cpu")
    assert text.strip() == tokenizer.decode(greedy(model, tokenizer.encode(prompt), 24)).strip()
