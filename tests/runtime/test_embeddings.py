"""`embed` and /v1/embeddings against sentence-transformers, for an encoder and for a decoder."""

import json
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import transformers
from sentence_transformers import SentenceTransformer

import tank_export
import tank_runtime
from support.embedding_toys import TEXTS, write_bert, write_modules
from support.family_toys import family_config, write_seeded
from support.servers import serving
from tank_runtime.errors import RequestError


@pytest.fixture(scope="module", params=["bert", "qwen3"])
def embedder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    if request.param == "bert":
        write_bert(folder)
    else:
        write_seeded(
            folder, transformers.AutoModel.from_config(family_config("qwen3", tie_word_embeddings=False))
        )
        write_modules(folder, "lasttoken")
    bundle = tank_export.build(folder, tmp_path_factory.mktemp("bundle"), target="cpu", dtype="f32")
    with serving(bundle, "--max-batch", 8, "--max-queue", 8) as server:
        yield SimpleNamespace(bundle=bundle, server=server, reference=SentenceTransformer(str(folder)))


def embedded(embedder, given, **fields):
    reply = embedder.server.client.embeddings.create(model="toy", input=given, **fields)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data]), reply.usage.prompt_tokens


def test_python(embedder):
    with tank_runtime.load(embedder.bundle) as model:
        for prompt in (None, "document"):
            wanted = embedder.reference.encode(TEXTS, prompt_name=prompt)
            np.testing.assert_allclose(model.embed(TEXTS, prompt), wanted, atol=2e-5)
        assert model.embed("a").shape == wanted[0].shape and len(model.embed([])) == 0
        if isinstance(model, tank_runtime.Model):
            with pytest.raises(RequestError, match="only embeds"):
                model.generate("a")


def test_the_route(embedder):
    wanted = embedder.reference.encode(TEXTS)
    for fields in ({}, {"encoding_format": "float"}):  # The client asks for base64 by default.
        np.testing.assert_allclose(embedded(embedder, TEXTS, **fields)[0], wanted, atol=2e-5)
    short = embedder.reference.encode(TEXTS[:1], truncate_dim=5, normalize_embeddings=True)
    np.testing.assert_allclose(embedded(embedder, TEXTS[0], dimensions=5)[0], short, atol=1e-4)
    ids = embedder.reference.tokenizer.encode("hello world")
    wanted = embedder.reference.encode("hello world", prompt_name="document")
    for given, count in ((ids, 1), ([ids] * 2048, 2048)):
        vectors, tokens = embedded(embedder, given)
        np.testing.assert_allclose(vectors, [wanted] * count, atol=2e-5)
        assert tokens == count * len(ids)


def test_scores_are_cosines(embedder):
    vectors = embedder.reference.encode(TEXTS, normalize_embeddings=True)
    with tank_runtime.load(embedder.bundle) as model:
        np.testing.assert_allclose(model.rerank(TEXTS[0], TEXTS[1:]), vectors[1:] @ vectors[0], atol=2e-5)
    data = json.loads(embedder.server.ask("/v1/score", {"text_1": TEXTS[:2], "text_2": TEXTS[3:]})[1])["data"]
    np.testing.assert_allclose(
        [each["score"] for each in data], (vectors[:2] * vectors[3:]).sum(1), atol=2e-5
    )


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"input": []}, "input"),
        ({"input": [[]]}, "empty"),
        ({"input": [[320]]}, "0 to 319"),
        ({"input": ["a", 1]}, "mixes"),
        ({"input": [1] * 5000}, "maximum context length"),
        ({"input": ["a"] * 2049}, "at most 2,048"),
        ({"dimensions": 1000}, "dimensions may be at most"),
        ({"prompt_name": "other"}, "no prompt 'other'"),
    ],
)
def test_bad_requests(embedder, fields, said):
    with pytest.raises(openai.BadRequestError, match=said):
        embedded(embedder, "a", extra_body=fields)


def test_other_routes_and_commands(embedder, tank):
    server, messages = embedder.server, [{"role": "user", "content": "a"}]
    for path, body in (("completions", {"prompt": "a"}), ("messages", {"messages": messages})):
        status, text = server.ask(f"/v1/{path}", body)
        assert status == 400 and "only embeds" in text
    assert json.loads(server.ask("/tokenize", {"prompt": "a"})[1])["count"] == 2
    assert server.ask("/health")[0] == 200 and server.metrics()["tank_requests_total"] >= 3
    assert "only embeds" in tank("generate", embedder.bundle, "--prompt", "a", status=2)
