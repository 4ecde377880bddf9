"""`rerank`, /v1/rerank and /v1/score, with a published cross-encoder and a toy of Qwen3-Reranker."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

import tank_export
import tank_runtime
from support.family_toys import family_config, write_seeded
from support.servers import serving
from tank_runtime.errors import OptionError, RequestError

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is known for its museums.",
    "",
    "Berlin has 3,520,031 inhabitants.",
    "A long text. " * 200,
]
SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
USUAL = "Given a web search query, retrieve relevant passages that answer the query"
PAIR_TEMPLATE = (
    "{% for role in ['system', 'query', 'document'] %}{% for m in messages if m.role == role %}"
    "<s>{{ m.content }}</s>{% endfor %}{% endfor %}?"
)


def answer(server, path, **body):
    status, text = server.ask(path, body)
    assert status == 200, text
    return json.loads(text)


@pytest.fixture(scope="module")
def marco(tmp_path_factory):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    bundle = tank_export.build(name, tmp_path_factory.mktemp("marco"), target="cpu")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def scores(queries, documents, **options):
        given = tokenizer(queries, documents, padding=True, truncation=True, return_tensors="pt", **options)
        with torch.no_grad():
            return model(**given).logits[:, 0].numpy(), int(given.attention_mask.sum())

    with serving(bundle) as server:
        yield SimpleNamespace(
            bundle=bundle, server=server, scores=scores, wanted=scores([QUERY] * 4, DOCUMENTS)
        )


def test_a_cross_encoder_gives_transformers_scores(marco):
    with tank_runtime.load(marco.bundle) as encoder:
        scores = encoder.rerank(QUERY, DOCUMENTS)
        assert scores.dtype == np.float32 and scores.argmax() == 2 and encoder.rerank(QUERY, []).shape == (0,)
        np.testing.assert_allclose(scores, marco.wanted[0], atol=1e-4)
        scores = encoder.rerank("Who wrote it?", ["Ann wrote it.", "It is long."])
        assert scores[0] > scores[1]
        for call, said in [
            (lambda: encoder.rerank(QUERY, "a text"), "list of texts"),
            (lambda: encoder.rerank(QUERY, [1]), "text"),
            (lambda: encoder.embed(QUERY), "is a reranker"),
        ]:
            with pytest.raises(RequestError, match=said):
                call()


def test_a_module_refuses_places_outside_its_rows(marco):
    module, ids = tank_runtime.load_module(marco.bundle), np.zeros(2, np.int32)
    with pytest.raises(RequestError, match="places holds 2"):
        module(ids, ids, ids, np.array([[0, 2]], np.int32), np.ones((1, 2), np.float32))


def test_rerank_gives_the_best_first(marco):
    wanted, tokens = marco.wanted
    reply = answer(marco.server, "/v1/rerank", query=QUERY, documents=DOCUMENTS, top_n=3)
    assert (
        reply["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens} and reply["id"] and reply["model"]
    )
    # This model's config says that its scores have no sigmoid.
    assert reply["results"] == [
        {
            "index": i,
            "document": {"text": DOCUMENTS[i]},
            "relevance_score": pytest.approx(wanted[i], abs=1e-4),
        }
        for i in np.argsort(-wanted)[:3]
    ]
    wrapped = [{"text": each} for each in DOCUMENTS[:3]] * 30
    reply = answer(marco.server, "/v2/rerank", query=QUERY, documents=wrapped, return_documents=False)
    assert sorted(each["index"] for each in reply["results"][:30]) == list(range(2, 90, 3))
    assert len(reply["results"]) == 90 and "document" not in reply["results"][0]


def test_score_takes_each_of_vllms_shapes(marco):
    def scores(**body):
        data = answer(marco.server, "/v1/score", **body)["data"]
        assert [(each["index"], each["object"]) for each in data] == [(i, "score") for i in range(len(data))]
        return pytest.approx([each["score"] for each in data], abs=1e-4)

    assert scores(text_1=QUERY, text_2=DOCUMENTS[0]) == marco.wanted[0][:1].tolist()
    assert scores(queries=QUERY, items=DOCUMENTS[:3]) == marco.wanted[0][:3].tolist()
    queries, documents = [QUERY, "What is Berlin known for?"], DOCUMENTS[:3:2]
    assert scores(queries=queries, documents=documents) == marco.scores(queries, documents)[0].tolist()
    cut = marco.scores(queries, documents, max_length=11)[0].tolist()
    assert scores(data_1=queries, data_2=documents, truncate_prompt_tokens=11) == cut
    cut = marco.scores(["How many"], ["A long text."])[0].tolist()
    assert scores(text_1=QUERY, text_2=DOCUMENTS[3], max_tokens_per_query=2, max_tokens_per_doc=4) == cut


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("rerank", {"query": "a", "documents": []}, "documents"),
        ("rerank", {"query": "a", "documents": ["a"] * 2049}, "2048"),
        ("rerank", {"query": "a", "documents": ["a"], "truncate_prompt_tokens": 2}, "special tokens"),
        ("rerank", {"query": "a", "documents": ["a"], "topn": 1}, "top_n"),
        ("score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "one for each"),
        ("score", {"text_1": "a"}, "exactly one of documents"),
        ("embeddings", {"input": "a"}, "is a reranker"),
        ("completions", {"prompt": "a"}, "only reranks"),
    ],
)
def test_bad_requests(marco, path, body, said):
    status, text = marco.server.ask(f"/v1/{path}", body)
    assert status == 400 and said in text


def test_a_model_for_chats_does_not_rerank(toy_bundle):
    with tank_runtime.load(toy_bundle()) as model, pytest.raises(RequestError, match="neither a reranker"):
        model.rerank("a", ["b"])


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """It is saved as the first release was, with vLLM's setting for its answers."""
    folder, config = tmp_path_factory.mktemp("qwen"), family_config("qwen3", max_position_embeddings=384)
    config.classifier_from_token = ["n", "y"]
    model = write_seeded(folder, transformers.AutoModelForCausalLM.from_config(config))
    vocabulary = folder / "tokenizer.json"
    for name in (vocabulary, folder / "tokenizer_config.json"):
        name.write_text(name.read_text().replace("<pad>", "<|im_start|>").replace("</s>", "<|im_end|>"))
    return SimpleNamespace(
        folder=folder, model=model, tokenizer=transformers.AutoTokenizer.from_pretrained(folder)
    )


def test_a_language_model_scores_yes_against_no(qwen, tmp_path):
    def wanted(document, instruction=USUAL):
        prompt = (
            f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n<Instruct>: {instruction}\n<Query>: "
            f"{QUERY}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        logits = qwen.model(torch.tensor([qwen.tokenizer.encode(prompt, add_special_tokens=False)])).logits
        yes, no = logits[0, -1, qwen.tokenizer.convert_tokens_to_ids(["y", "n"])].tolist()
        return yes - no

    # A parameter file carries the scoring, and the forms that cannot are refused.
    file = tank_export.convert(qwen.folder, tmp_path / "model.irpa")
    with pytest.raises(OptionError, match="after this model's pooling"):
        tank_export.convert(qwen.folder, tmp_path / "model.gguf")
    bundle = tank_export.build(file, tmp_path / "bundle", target="cpu", dtype="f32")
    with tank_runtime.load(bundle) as model:
        scores = model.rerank(QUERY, DOCUMENTS)
    np.testing.assert_allclose(scores[:3], list(map(wanted, DOCUMENTS[:3])), atol=1e-4)
    with serving(bundle) as server:
        reply = answer(server, "/v1/score", queries=QUERY, documents=DOCUMENTS[3], use_activation=False)
        assert reply["data"][0]["score"] == pytest.approx(scores[3], abs=1e-4)
        assert 380 < reply["usage"]["prompt_tokens"] <= 384
        (result,) = answer(server, "/rerank", query=QUERY, documents=["a"], instruction="Be fair")["results"]
        assert result["relevance_score"] == pytest.approx(1 / (1 + np.exp(-wanted("a", "Be fair"))), abs=1e-4)


def test_a_language_model_that_sentence_transformers_saved(qwen, tmp_path):
    """The present release has a LogitScore module, a template for pairs and its instruction as a prompt."""
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    source = shutil.copytree(qwen.folder, tmp_path / "source")
    (source / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    modules = [Transformer(str(source), transformer_task="text-generation"), LogitScore(7, 9)]
    theirs = CrossEncoder(modules=modules, prompts={"query": "Be fair"}, default_prompt_name="query")
    theirs.save(str(tmp_path / "saved"))
    wanted = theirs.predict([(QUERY, each) for each in DOCUMENTS[:3]], activation_fn=torch.nn.Identity())
    bundle = tank_export.build(tmp_path / "saved", tmp_path / "bundle", target="cpu", dtype="f32")
    with tank_runtime.load(bundle) as model:
        np.testing.assert_allclose(model.rerank(QUERY, DOCUMENTS[:3]), wanted, atol=1e-4)
