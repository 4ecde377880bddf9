"""lm-eval and GuideLLM, as they are published, against a server. Each is skipped unless it is on PATH.

They bring many packages, so install them apart: `pip install 'lm-eval[api,hf]' guidellm`.
"""

import json
import os
import shutil
import subprocess

import pytest

from support.servers import serving

QUESTIONS = [
    {"question": "What is the capital of France?", "choices": ["Paris", "a lazy dog", "é"], "answer": 0},
    {"question": "The quick brown fox", "choices": ["jumps", "listens, then writes"], "answer": 1},
    {"question": "Hello", "choices": ["world", "assistant"], "answer": 0},
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{ question * 30 }}"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{ choices[0] }}",
        "generation_kwargs": {"until": ["the"], "max_gen_toks": 8, "do_sample": False},
    },
}


def needs(program):
    return pytest.mark.skipif(shutil.which(program) is None, reason=f"needs {program}")


@pytest.fixture(scope="module")
def server(toy_bundle):
    with serving(toy_bundle(), key=None) as server:
        yield server


def run(folder, *command):
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder), "no_proxy": "*"}
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | offline
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


@needs("lm_eval")
def test_lm_eval_gets_what_its_transformers_backend_does(server, toy, tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": "data.jsonl"}, "test_split": "train"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(
            json.dumps({"task": name, "doc_to_text": "question"} | data | task)
        )

    def answers(model, settings):
        options = ["--model", model, "--model_args", settings, "--device", "cpu", "--batch_size", "2"]
        tasks = ["--include_path", ".", "--tasks", ",".join(TASKS), "--log_samples", "--output_path", model]
        run(tmp_path, "lm_eval", *options, *tasks)
        files = (next(tmp_path.glob(f"{model}/*/samples_{name}_*")) for name in TASKS)
        return [
            [each for line in path.open() for each in json.loads(line)["filtered_resps"]] for path in files
        ]

    # Both read windows of 128 tokens. The backend for servers keeps two of its `max_length` back.
    ours = answers("local-completions", f"model=toy,base_url={server.url}/v1/completions,max_length=130")
    theirs = answers("hf", f"pretrained={toy.folder},dtype=float32,add_bos_token=False,max_length=128")
    assert [float(value) for value, _ in ours[0]] == pytest.approx([float(v) for v, _ in theirs[0]], abs=1e-3)
    assert [greedy for _, greedy in ours[0]] == [greedy for _, greedy in theirs[0]] and len(ours[0]) == 7
    assert list(map(float, ours[1])) == pytest.approx(list(map(float, theirs[1])), rel=1e-5)
    assert ours[2] == theirs[2]


@needs("guidellm")
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_guidellm(server, toy, tmp_path, route):
    options = {
        "backend": f"kind=openai_http,target={server.url},request_format={route}",
        "tokenizer": f"kind=huggingface_auto,model={toy.folder}",
        "data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
        "profile": "kind=concurrent,streams=2",
        "constraint": "kind=max_requests,count=6",
        "output": "kind=json,path=report.json",
    }
    run(tmp_path, "guidellm", "run", "--disable-progress", *(f"--{k}={v}" for k, v in options.items()))
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert not requests["errored"] and [each["output_tokens"] for each in requests["successful"]] == [16] * 6
