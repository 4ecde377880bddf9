"""The kernels for Arm under qemu, at both levels: their cases, and a real model."""

import json
import re

import numpy as np
import pytest
import torch
import transformers

import tank_export
import tank_runtime
from support.makers import MODEL
from support.qemu import CORES, needs_qemu, python_on
from tank_export.selftest import recording
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.errors import DeviceError
from tank_runtime.verify.numbers import centred, overall, row_errors

pytestmark = needs_qemu

# All cases of `tank doctor --kernels` would take many minutes. These reach each way of decoding and of
# multiplying: one row meets `sdot` alone, 3, 5 and 11 go in pairs with one left, and 33 fill panels.
_ROWS = r", (1|3|5|11|33) rows"
_CODES = "int4|int4-reordered|int8|q2_k|q3_k|q4_k|q5_1|q6_k|iq4_xs|iq2_xs|nvfp4"
_PRODUCTS = rf"(linear (({_CODES}) by int8|half|fp8-pow2)|experts mxfp4){_ROWS}"
#: The second level differs only in its products, so it leaves out the other kernels.
CASES = {
    "arm64": rf"{_PRODUCTS}|linear (f16|nf4|iq4_xs){_ROWS}|attention (24|32|latent), (decode|mixed)"
    r"|(indexer f32|delta net|mamba2|short conv), mixed|dense attention causal-gqa, 45 keys|[^,]+",
    "arm64-i8mm": rf"{_PRODUCTS}|(linear (fp6|fp8-blocks|mxfp8)|experts fp8){_ROWS}",
}


@pytest.mark.parametrize("level", CORES)
def test_the_kernels_agree_with_their_references(level, tank, tmp_path, monkeypatch):
    cases = [
        case for case in recording._cases(recording.find_target(level)) if re.fullmatch(CASES[level], case[0])
    ]
    monkeypatch.setattr(recording, "_cases", lambda target: cases)
    tank("doctor", "--kernels", "--target", level, "--record", file := tmp_path / "kernels.reference")
    report = json.loads(
        python_on(level, "-m", "tank_runtime", "doctor", "--kernels", "--reference", file, "--json")
    )
    assert report["devices"][0]["name"].endswith(f"level {level}")
    assert len(cases) > 70 and [each["name"] for each in report["kernels"] if each["passed"]] == [
        name for name, *_ in cases
    ]


RUN = """
import json, sys
import numpy as np
import tank_runtime

model = tank_runtime.load(sys.argv[1], threads=1)
np.save(sys.argv[2], model.logits(json.loads(sys.argv[3])))
print(model.manifest.compiled.target, model.generate("The capital of France is", 2)[0].text)
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm") / "bundle"
    tank_export.build(
        MODEL, folder, target="arm64,arm64-i8mm", quant="int8", head_quant="int8", max_seq_len=64
    )
    return folder


@pytest.mark.parametrize("level", CORES)
def test_a_real_model_runs_with_the_best_program_that_the_cpu_can(level, bundle, tmp_path):
    tokens = tank_runtime.load_tokenizer(bundle).encode("The capital of France is")
    printed = python_on(level, "-c", RUN, bundle, tmp_path / "logits.npy", json.dumps(tokens))
    assert printed.split() == [level, "Paris."]
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    assert overall(row_errors(centred(np.load(tmp_path / "logits.npy")), centred(expected))) < 0.1


def test_a_bundle_is_refused_on_another_architecture(bundle):
    assert read_manifest(bundle).targets == ("arm64", "arm64-i8mm")
    with pytest.raises(DeviceError, match="compiled for aarch64 CPUs, and this one is x86_64"):
        tank_runtime.load(bundle)


def test_a_bundle_is_refused_below_its_level(tank, tmp_path):
    file = tmp_path / "kernels.reference"
    tank("doctor", "--kernels", "--target", "arm64-i8mm", "--only", "take", "--record", file)
    said = python_on("arm64", "-m", "tank_runtime", "doctor", "--kernels", "--reference", file, status=2)
    assert "a CPU with bf16, i8mm, which this one lacks" in said
