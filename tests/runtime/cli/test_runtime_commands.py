"""`tank generate`, `chat`, `eval`, `bench` and `inspect`."""

import argparse
import dataclasses
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import tank_export.cli
from support.toys import write_toy
from tank_export.building.options import OPTIONS
from tank_runtime.bundle import building
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.cli import common
from tank_runtime.device.session import Session
from tank_runtime.verify.speed import cache_bytes_read

TEXT = "The quick brown fox jumps over the lazy dog.\nA user asks, and the assistant answers.\n"


@pytest.fixture(scope="module")
def tokenizer(toy):
    return transformers.PreTrainedTokenizerFast.from_pretrained(toy.folder)


def continuation(toy, prompt, count):
    whole = toy.model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return whole[0, len(prompt) :].tolist()


def reply(toy, tokenizer, messages, count):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return tokenizer.decode(continuation(toy, prompt, count), skip_special_tokens=True)


def test_generate(tank, toy, toy_bundle, tokenizer):
    command = ("generate", toy_bundle(), "--prompt", "Hello", "--max-tokens", 8)
    tokens = continuation(toy, tokenizer.encode("Hello"), 8)
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    assert tank(*command, "--json") == {"text": text, "token_ids": tokens, "finish_reason": "length"}
    assert tank(*command) == text + "\n"
    assert tank(*command, "--chat") == reply(toy, tokenizer, [{"role": "user", "content": "Hello"}], 8) + "\n"


def test_generate_from_standard_input_with_a_system_message(tank, toy, toy_bundle, tokenizer, monkeypatch):
    def run(data, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return tank("generate", toy_bundle(), "--system", "Be brief.", "--max-tokens", 8, status=status)

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "é\nHello"}]
    assert run("é\nHello\n".encode()) == reply(toy, tokenizer, messages, 8) + "\n"
    assert (
        "no prompt" in run(b"", 2) and "not UTF-8" in run(b"\xff", 2) and "16 MiB" in run(bytes(17 << 20), 2)
    )


def test_chat_remembers_until_reset(tank, toy, toy_bundle, tokenizer, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Forget this\n/reset\nHello\n\nAgain\n/exit\nUnread\n"))
    messages = [{"role": "system", "content": "Be brief."}]
    for text in ("Hello", "Again"):
        messages.append({"role": "user", "content": text})
        messages.append({"role": "assistant", "content": reply(toy, tokenizer, messages, 5)})
    result = tank("chat", toy_bundle(), "--system", "Be brief.", "--max-tokens", 5, "--json")
    assert result == {"messages": messages}


def test_eval(tank, toy, toy_bundle, tokenizer, tmp_path):
    (tmp_path / "text").write_text(TEXT * 2, "utf-16", newline="\r\n")
    other = write_toy(tmp_path / "other", seed=1)
    ids = tokenizer.encode(TEXT * 2, add_special_tokens=False)
    windows = [torch.tensor([[1, *ids[at : at + 69]]]) for at in range(0, len(ids), 69)]
    with torch.no_grad():
        q, p = (torch.cat([m(w).logits[0, :-1] for w in windows]).log_softmax(1) for m in (toy.model, other))
    command = ("eval", toy_bundle(), "--text", tmp_path / "text", "--context", 70, "--json")
    wanted = {
        "perplexity": torch.nn.functional.nll_loss(q, torch.tensor(ids)).exp().item(),
        "tokens": len(ids),
        "reference_perplexity": torch.nn.functional.nll_loss(p, torch.tensor(ids)).exp().item(),
        "kl_divergence": torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True).item(),
        "top1_agreement": (p.argmax(1) == q.argmax(1)).float().mean().item(),
    }
    assert len(windows) > 1
    assert tank(*command, "--against", tmp_path / "other") == pytest.approx(wanted, rel=1e-4)
    assert tank(*command, "--against", toy.folder)["top1_agreement"] == 1


def test_bench_counts_the_bytes_of_a_step(tank, toy, toy_bundle):
    result = tank("bench", toy_bundle(), "--prompt-tokens", 20, "--decode-tokens", 5, "--batch", 3, "--json")
    seconds = result["decode_step_ms"] / 1e3
    weights = sum(tensor.nbytes for name, tensor in toy.model.named_parameters() if "embed" not in name)
    # Three contexts of 21 to 25 tokens; two layers of two keys and two values of 16 floats.
    cache = 3 * 23 * 2 * 4 * 16 * 4
    assert result["decode_gb_per_s"] * 1e9 * seconds == pytest.approx(weights + cache)
    assert result["decode_tokens_per_s"] * seconds == pytest.approx(3)
    assert result["prefill_tokens_per_s"] * result["prefill_ms"] / 1e3 == pytest.approx(60)


def test_bench_counts_only_the_window_of_a_layer_that_has_one(toy_bundle):
    model = dataclasses.replace(read_manifest(toy_bundle()).model, windowed_layers=1, window=8)
    assert [cache_bytes_read(model, length) // (4 * 16 * 4) for length in (5, 20)] == [5 + 5, 20 + 8]


def test_bench_reports_no_speed_for_nan(tank, toy_bundle, monkeypatch):
    sample = Session.sample

    def broken_decode(self, cache, sampling, *rest):
        result = sample(self, cache, sampling, *rest)(0)
        result.logprobs *= np.nan if sampling.top_k_seed[0, 3] > 130 else 1
        return lambda nap: result

    monkeypatch.setattr(Session, "sample", broken_decode)
    assert "not finite" in tank("bench", toy_bundle(), "--random-weights", status=2)


def test_inspect(tank, toy, toy_bundle):
    weights = sum(tensor.nbytes for tensor in toy.model.parameters())
    result = tank("inspect", toy_bundle(), "--json")
    assert result["weight_bytes"] == weights and "prefill_bs1" in result["entry_points"]
    cache = {"dtype": "f32", "page_size": 16, "layers": 2, "kv_heads": 2, "head_dim": 16, "page_bytes": 8192}
    assert result["cache"] == cache
    sizes = {"state_elements": 0, "window": 0, "parts": 1, "spare_layers": 0}
    sizes |= {"bytes_a_token": 512, "bytes_a_full_sequence": 256 * 512}
    assert result["pools"] == [cache | sizes | {"name": "kv", "kind": "paged_kv", "layers": [0, 1]}]
    for path in (toy_bundle(), toy.folder):
        summary, *_, tensors = tank("inspect", path).split("\n\n")
        assert "parameters" in summary and "blk.1.ffn_down.weight" in tensors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("generate", "--prompt", "x " * 300), "too long"),
        (("generate", "--prompt", "x", "--top-p", 2), "top_p"),
        (("generate", "--prompt", "x", "--quant", "fp8"), "--quant is a build option"),
        (("generate", "--prompt", "x", "--kv-pages", 10**12), "KV cache of 1,000,000,000,000 pages needs"),
        (("eval", "--text", "absent.txt"), "absent.txt"),
        (("eval", "--text", __file__, "--context", 300), "--context"),
        (("bench", "--prompt-tokens", 250), "--prompt-tokens"),
    ],
)
def test_bad_input_exits_2(tank, toy_bundle, arguments, message):
    assert message in tank(*arguments, toy_bundle(), status=2)


def test_a_source_needs_the_full_install(tank, toy, toy_bundle, monkeypatch):
    for module in (common, building):
        monkeypatch.setattr(module, "find_builder", lambda: None)
    assert "full install" in tank("generate", toy.folder, "--prompt", "x", status=2)
    assert tank("generate", toy_bundle(), "--prompt", "x", "--max-tokens", 2, "--json")["token_ids"]
    for words in (("serve", toy_bundle(), "--quant", "fp8"), ("chat", "--quant=fp8", "x"), ("build", "x")):
        assert "use `pip install .`" in tank(*words, status=2)


def test_the_serving_only_install_knows_what_the_full_one_adds():
    tank_export.cli.add_commands(commands := argparse.ArgumentParser().add_subparsers())
    assert (set(common.BUILD_COMMANDS), set(common.BUILD_OPTIONS)) == (
        commands.choices.keys(),
        OPTIONS.keys(),
    )


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tank_runtime", *map(str, arguments)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.split("|")[-1].strip() for line in log.splitlines()}


def test_commands_import_only_what_they_need(toy_bundle):
    assert not imported_by("--help") & {"numpy", "tokenizers", "iree", "torch"}
    modules = imported_by("generate", toy_bundle(), "--prompt", "x", "--max-tokens", 1)
    assert "iree.runtime" in modules and not modules & {"torch", "iree.compiler", "sharktank_like"}
