import copy
import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch
from family_cases import CASES, TOKENS, ours, theirs
from toys import write_toy

import tank_export
import tank_runtime
from sharktank_like.sources import open_source


def write_case(folder, case):
    return write_toy(folder, **copy.deepcopy(CASES[case]))


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers_from_safetensors_and_from_gguf(tmp_path, case):
    model = write_case(tmp_path, case)
    file = tank_export.convert(tmp_path, tmp_path / "toy.gguf")
    copied = tank_export.convert(file, tmp_path / "toy.irpa")
    for tokens in (TOKENS[:32], TOKENS):  # On both sides of longrope's switch.
        expected = theirs(model, tokens)
        for source in (tmp_path, file, copied):
            np.testing.assert_allclose(ours(open_source(source), tokens), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_the_logits_of_transformers(tmp_path, case):
    llama_cpp = pytest.importorskip("llama_cpp")
    model = write_case(tmp_path, case)
    file = tank_export.convert(tmp_path, tmp_path / "toy.gguf")
    # llama.cpp applies a window in Gemma only. Its cache is f16, hence the tolerance.
    tokens = TOKENS[:20] if CASES[case].get("sliding_window") and case != "gemma3" else TOKENS
    runner = llama_cpp.Llama(
        str(file), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    runner.eval(tokens)
    np.testing.assert_allclose(runner.scores[: len(tokens)], theirs(model, tokens), atol=0.03, rtol=0)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_multimodal_gemma_gives_its_text_model_and_says_so(tmp_path, caplog, prefix):
    expected = theirs(write_case(tmp_path, "gemma3"))
    text = json.loads((tmp_path / "config.json").read_text())
    for key in ("rope_parameters", "layer_types", "tie_word_embeddings", "architectures"):
        del text[key]
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "sliding_window_pattern": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    tensors = {name.replace("model.", prefix, 1): tensor.clone() for name, tensor in saved.items()}
    safetensors.torch.save_file(tensors | {"vision_tower.w": torch.ones(2)}, tmp_path / "model.safetensors")
    np.testing.assert_allclose(ours(open_source(tmp_path)), expected, atol=1e-4, rtol=0)
    assert "vision_tower" in caplog.text


@pytest.mark.parametrize("case", ["gemma3", "longrope"])
def test_a_bundle_built_from_gguf_generates_what_transformers_does(tmp_path, case):
    reference = write_case(tmp_path, case)
    file = tank_export.convert(tmp_path, tmp_path / "toy.gguf")
    model = tank_runtime.load(tank_export.build(file, tmp_path / "bundle", target="cpu", page_size=16))
    np.testing.assert_allclose(model.logits(TOKENS), theirs(reference), atol=1e-4, rtol=0)
    tokens = TOKENS[:28]
    for _ in range(10):
        tokens.append(int(theirs(reference, tokens)[-1].argmax()))
    assert model.generate([TOKENS[:28]], max_tokens=10, ignore_eos=True)[0].token_ids == tokens[28:]
    chat = [{"role": "user", "content": "Hello world"}]
    assert model.tokenizer.encode_chat(chat) == tank_runtime.load_tokenizer(tmp_path).encode_chat(chat)


@pytest.mark.parametrize(
    ("preset", "count"),
    [
        ("llama-2-7b-fp6", 6_738_415_616),
        ("llama-3.2-1b", 1_235_814_400),
        ("llama-3.1-70b", 70_553_706_496),
        ("qwen3-8b", 8_190_735_360),
    ],
)
def test_presets_have_the_published_parameter_counts(preset, count):
    assert sum(map(math.prod, open_source(preset).config.plain_shapes().values())) == count
