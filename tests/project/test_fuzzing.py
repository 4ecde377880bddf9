"""Seeded damage to every kind of file that tank reads. It must be read, or refused with a `TankError`.

TANK_FUZZ_SEED and TANK_FUZZ_TRIALS choose another, longer run. The byte-level fuzzing of IRPA, GGUF and
manifest files is beside their other tests.
"""

import copy
import json
import os
import random
import re
import shutil
import time
from pathlib import Path

import pytest
import torch

import tank_export
import tank_runtime
from sharktank_like import quantize
from sharktank_like.containers import irpa
from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources import parameter_file
from support import ROOT
from support.adapters import write_adapter
from support.family_toys import SCALINGS, TOYS, write_family
from support.graphs import inductor, mlir
from support.packed_toys import write_packed
from support.parameter_files import tensors_of, write_sharktank
from support.published import LAYOUTS, publish
from support.toys import write_toy
from tank_export.building.opening import open_model
from tank_export.building.plan import make_plan
from tank_export.diff import command as diff
from tank_runtime import TankError
from tank_runtime.bundle.manifest import LoraOrder, LoraSite
from tank_runtime.lora import read_adapter

TRIALS, SEED = int(os.environ.get("TANK_FUZZ_TRIALS", 60)), int(os.environ.get("TANK_FUZZ_SEED", 0))
JUNK = [None, True, False, 0, 1, -1, 3, 2**31, 2**63, 10**400, 0.5, -0.0, 1e-300, 1e308, float("nan")]
JUNK += ["", "7", "x", "../x", "\0", "\ud800", "(", [], [0], [2**40, 2**40], [[]], [None], {}, {"a": 1}, [{}]]
pytestmark = pytest.mark.filterwarnings("ignore")


def places(value):
    """Each container in a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(min(len(value), 3)) if isinstance(value, list) else ()
    for key in list(keys)[:60]:
        yield value, key
        yield from places(value[key])


def mutated_json(data, rng):
    settings = json.loads(data)
    for _ in range(rng.choice([1, 1, 2])):
        container, key = rng.choice(list(places(settings)) or [([0], 0)])
        if rng.random() < 0.1:
            del container[key]
        else:
            container[key] = copy.deepcopy(rng.choice(JUNK))
    return json.dumps(settings).encode()


def mutated_bytes(data, rng, within=None):
    at = rng.randrange(within or len(data))
    if rng.random() < 0.1:
        return data[:at]
    patch = rng.choice([rng.randbytes(1), b"9", b"\0", b"\xff" * 8, (2**31).to_bytes(8, "little")])
    return data[:at] + patch + data[at + len(patch) :]


def mutated_text(data, rng):
    pieces = re.findall(r"\w+|\W", data.decode())
    junk = ["", "(", ")", "{", "}", '"', "\n", "%", "[", "-1", "0", "1e999", "9" * 30, "nan", "[[]]", '"x"']
    for _ in range(rng.choice([1, 1, 3])):
        pieces[rng.randrange(len(pieces))] = rng.choice([*junk, rng.choice(pieces)])
    return "".join(pieces).encode()


def fuzz(path, mutate, read):
    clean, rng, refused = path.read_bytes(), random.Random(SEED), 0
    read()
    for _ in range(TRIALS):
        path.write_bytes(damaged := mutate(clean, rng))
        start = time.process_time()
        try:
            read()
        except TankError as error:
            refused += 1
            assert len(str(error)) < 1000
        except Exception as error:
            error.add_note(f"{path.name}: {damaged[:2500]}")
            raise
        assert time.process_time() - start < 30, "damage must not cause endless work"
    path.write_bytes(clean)
    assert refused


def run(source):
    checkpoint = open_model(source)
    up = next(name for name in checkpoint.config.matrices() if ".ffn_up" in name)
    quantize.dequantize(checkpoint, "f32").tensors[f"{up}.weight"].load()
    eager.logits(Transformer(checkpoint), [0, 1])


@pytest.fixture
def folder(toy, tmp_path):
    return shutil.copytree(toy.folder, tmp_path / "toy")


@pytest.mark.parametrize("family", TOYS)
def test_the_config_of_each_family(tmp_path, family):
    write_family(tmp_path, family)
    fuzz(tmp_path / "config.json", mutated_json, lambda: run(tmp_path))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_rope_settings(tmp_path, scaling):
    write_toy(tmp_path, rope_parameters=SCALINGS[scaling] | {"rope_theta": 1e4})
    fuzz(tmp_path / "config.json", only("rope_parameters"), lambda: run(tmp_path))


def only(key):
    def mutate(data, rng):
        settings = json.loads(data)
        return json.dumps(settings | json.loads(mutated_json(json.dumps({key: settings[key]}), rng))).encode()

    return mutate


@pytest.mark.parametrize("name", ["compressed-tensors blocks", "fp8 blocks", "quark", "modelopt"])
def test_fp8_settings(toy, tmp_path, name):
    publish(toy, LAYOUTS[name], tmp_path)
    if LAYOUTS[name].files:
        fuzz(tmp_path / "hf_quant_config.json", mutated_json, lambda: run(tmp_path))
    else:
        fuzz(tmp_path / "config.json", only("quantization_config"), lambda: run(tmp_path))


@pytest.mark.parametrize("name", ["AWQ", "GPTQ, desc_act", "W4A16, asymmetric", "NVFP4"])
def test_packed_checkpoints(toy, tmp_path, name):
    write_packed(toy, name, tmp_path)
    fuzz(tmp_path / "config.json", only("quantization_config"), lambda: run(tmp_path))
    file = tmp_path / "model.safetensors"
    header = 8 + int.from_bytes(file.read_bytes()[:8], "little")
    fuzz(file, lambda data, rng: mutated_bytes(data, rng, header), lambda: run(tmp_path))


def test_a_shard_index_and_a_shard(tmp_path):
    write_toy(tmp_path, max_shard_size="300KB")
    fuzz(tmp_path / "model.safetensors.index.json", mutated_json, lambda: run(tmp_path))
    shard = min(tmp_path.glob("*.safetensors"))
    header = 8 + int.from_bytes(shard.read_bytes()[:8], "little")
    fuzz(shard, lambda data, rng: mutated_bytes(data, rng, header), lambda: run(tmp_path))


@pytest.mark.parametrize(
    ("name", "mutate"),
    [
        ("tokenizer.json", mutated_json),
        ("tokenizer_config.json", mutated_json),
        ("chat_template.jinja", mutated_text),
    ],
)
def test_the_tokenizers_files(folder, name, mutate):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "unused"}))

    def read():
        open_model(folder)
        tokenizer = tank_runtime.load_tokenizer(folder)
        tokenizer.decode(tokenizer.encode("Hello é", add_special_tokens=True))
        tokenizer.encode_chat([{"role": "user", "content": "Hello <s>"}])

    fuzz(folder / name, mutate, read)


def test_a_preset(tmp_path):
    path = Path(shutil.copy(ROOT / "configs/llama-3.1-8b-fp8.toml", tmp_path))
    path.write_text(re.sub("#.*", "", path.read_text()))
    fuzz(path, mutated_text, lambda: Transformer(make_plan(path, {}, compiled=False).checkpoint))


@pytest.mark.parametrize("entry", ["__tank__", "__AMD_SHARK_DATASET__", "__AMD_SHARK_INFERENCE_TENSORS__"])
def test_the_description_in_a_parameter_file(toy, tmp_path, entry):
    """With a valid checksum, as another tool's edit would leave it."""
    clean, path, text = tmp_path / "clean.irpa", tmp_path / "toy.irpa", tmp_path / "entry"
    if entry == "__tank__":
        tank_export.convert(toy.folder, clean, quant="fp8", target="cpu")
    else:
        write_sharktank(clean, tensors_of(toy.folder))
    entries = irpa.read(clean)
    text.write_bytes(entries[entry].load().numpy().tobytes())

    def read():
        irpa.write(path, entries | {entry: parameter_file._as_tensor(text.read_bytes())}, lambda _: None)
        run(path)

    fuzz(text, mutated_json, read)


def test_a_gguf_file_with_its_tokenizer(toy, tmp_path):
    path = tank_export.convert(toy.folder, tmp_path / "toy.gguf", gguf_type="q8_0")
    header = path.read_bytes().index(b"output_norm.weight")

    def read():
        tank_runtime.load_tokenizer(path).encode("Hello")
        run(path)

    fuzz(path, lambda data, rng: mutated_bytes(data, rng, header), read)


def test_an_adapter(toy, tmp_path):
    write_adapter(toy.model, tmp_path, r=2, target_modules=["q_proj"], rank_pattern={"1.self_attn.q_proj": 3})
    sites = {f"blk.{layer}.attn_q": LoraSite(0, 96, 96) for layer in (0, 1)} | {
        "output": LoraSite(0, 96, 320)
    }

    def read():
        adapter = read_adapter(tmp_path, sites, LoraOrder(16))
        assert all(torch.tensor(each[0].b).isfinite().all() for each in adapter.values())

    fuzz(tmp_path / "adapter_config.json", mutated_json, read)
    fuzz(tmp_path / "adapter_model.safetensors", lambda data, rng: mutated_bytes(data, rng, 500), read)


@pytest.mark.parametrize("name", ["program.mlir", "program.py", "toy.gguf", "toy.irpa", "toy.safetensors"])
def test_what_diff_compares(toy, tmp_path, name):
    clean, path = tmp_path / f"clean-{name}", tmp_path / name
    if name.startswith("toy"):
        tank_export.convert(toy.folder, clean)
    else:
        clean.write_text(mlir() if name.endswith("mlir") else inductor())
    shutil.copy(clean, path)
    fuzz(
        path,
        lambda data, rng: mutated_bytes(data, rng, min(len(data), 9000)),
        lambda: diff.compare(clean, path),
    )
