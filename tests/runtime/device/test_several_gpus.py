"""Stages and experts in host memory, through IREE's CUDA driver on a stand-in with two GPUs.

The stand-in keeps each GPU's memory and kernels apart, and refuses managed memory.
"""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tank_runtime
from support.family_toys import write_family
from support.gpu_stand_in import stand_in
from tank_runtime.bundle import sizing
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.errors import DeviceError

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="The stand-in needs a C compiler.")
GPUS, PROMPT = "sm_89,sm_89", [5, 77]
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
SHAPE |= {"num_hidden_layers": 4, "num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": None}
RUN = """
import json, sys, tank_runtime
from tank_runtime.device import host_experts
from tank_runtime.machine.cuda import Cuda
host_experts._STREAMING_CHOICES = 1
model = tank_runtime.load(sys.argv[1], 4, check=False, **json.loads(sys.argv[2]))
held = [2**31 - Cuda(i).free_bytes() for i in range(2)]
(reply,) = model.generate([json.loads(sys.argv[3])], 2, ignore_eos=True, logprobs=0)
print(json.dumps([held, reply.token_ids, reply.logprobs, model.logits(reply.token_ids[:1]).tolist()]))
"""


@pytest.fixture(scope="module")
def gpu():
    with stand_in() as made:
        yield made


@pytest.fixture(scope="module")
def bundle(gpu, tmp_path_factory):
    write_family(folder := tmp_path_factory.mktemp("toy"), "mixtral", **SHAPE)
    options = ["--target", "cpu,sm_89", "--page-size", 4, "--max-seq-len", 8]
    (built,) = gpu.tank(GPUS, ["build", folder, "-o", folder / "bundle", *options])
    assert built.status == 0, built.err
    return folder / "bundle"


def run(gpu, bundle, **options):
    """Holds a reply to the CPU's. Returns the bytes that each GPU holds after loading, and what was said."""
    command = [sys.executable, "-c", RUN, bundle, json.dumps(options), json.dumps(PROMPT)]
    done = subprocess.run(command, env=gpu.environment(GPUS), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:] + gpu.take("refusals")
    on_cpu = tank_runtime.load(bundle, devices=["cpu"])
    (wanted,) = on_cpu.generate([PROMPT], 2, ignore_eos=True, logprobs=0)
    held, tokens, logprobs, logits = json.loads(done.stdout)
    assert tokens == wanted.token_ids
    np.testing.assert_allclose(logprobs, wanted.logprobs, atol=1e-4)
    np.testing.assert_allclose(logits, on_cpu.logits(tokens[:1]), atol=1e-4)
    return held, done.stderr


def test_a_model_that_does_not_fit_one_gpu_takes_two(gpu, bundle):
    manifest = read_manifest(bundle)
    size = manifest.weight_bytes
    limit = sizing.activation_bytes(manifest.model, sizing.step_size(True)) + size * 3 // 4
    held, said = run(gpu, bundle, gpu_memory=limit)
    assert "too large for one GPU, so it has layers 0 to 1 on cuda:0, layers 2 to 3 on cuda:1." in said
    assert all(0.45 * size < each < 0.55 * size for each in held)


def test_experts_in_host_memory_and_a_stage_on_the_cpu(gpu, bundle):
    """The prompt streams three layers' experts through two slots, and the next token reads one in place."""
    held, _ = run(gpu, bundle, devices=["cuda:1", "cpu"], layer_split=[3, 1], host_experts=1)
    # Each of a layer's two norms is padded to 256 bytes.
    experts, rest = 2 * 3 * 32 * 32 * 4, (3 * 32 + 2) * 32 * 4 + 2 * 256
    assert held == [0, 2 * experts + 3 * rest]


def test_experts_in_host_memory_on_one_gpu(gpu, bundle):
    """One stage has all layers, and so runs without a pipeline."""
    held, _ = run(gpu, bundle, devices=["cuda:0"], host_experts=2)
    assert 0 < held[0] < read_manifest(bundle).weight_bytes and not held[1]


def test_a_target_that_the_bundle_lacks_is_named(gpu, bundle, tank, tmp_path):
    assert read_manifest(bundle).targets == ("sm_89", "cpu")
    tank("compile", copy := shutil.copytree(bundle, tmp_path / "copy"), "--target", "cpu")
    assert sorted(path.name for path in copy.glob("*.vmfb")) == ["model.vmfb"]
    (result,) = gpu.tank(GPUS, ["generate", copy, "--prompt", "a", "--devices", "cuda:1,cpu"])
    assert result.status == 2 and "cannot run on cuda:1" in result.err and "--target cpu,sm_89" in result.err
    with pytest.raises(DeviceError, match="There is no cuda:9"):
        tank_runtime.load(bundle, devices=["cuda:9", "cpu"])
