"""Each family of encoders, and what follows a pooling, against transformers and sentence-transformers."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)

import tank_export
import tank_runtime
from sharktank_like.sources import encoders, sentence_modules
from sharktank_like.sources.source import Source
from support.embedding_toys import TEXTS, write_encoder
from tank_export.building.encoders import stored_encoder
from tank_runtime.bundle.dense import through
from tank_runtime.embedding import encode_text, finish_vectors
from tank_runtime.embedding.encoder import batch_arrays
from tank_runtime.embedding.texts import Pairs
from tank_runtime.errors import SourceError

FAMILIES = ["bert", "xlm-roberta", "mpnet", "modernbert"]
CLASSIFIER = transformers.AutoModelForSequenceClassification
# RoBERTa and MPNet give no position to their padding id, which is <pad> in one toy and <s> in the other.
DOCUMENTS = [*TEXTS, "a <pad> b <s> c"]


def eager(folder, rows, seconds=None):
    """What the bundle computes, from the references of its ops."""
    settings = encoders.read_settings(source := Source(folder))
    (tensors, dense), config = encoders.read(source, settings, "f32"), settings.config
    arrays = batch_arrays(rows, np.array(seconds or [999] * len(rows)), settings.pooling, False)
    arrays["segments"] *= config.segments > 1
    del arrays["mask"]
    pooled = stored_encoder(config, tensors, "f32", None)(**{k: torch.tensor(v) for k, v in arrays.items()})
    dense += sentence_modules.read_dense(folder, config.width, settings.pooling.reranks)
    return finish_vectors(through(dense, pooled.numpy()), settings.pooling)


def pairs_of(folder, query, documents):
    pairs = Pairs(
        tank_runtime.load_tokenizer(folder), encoders.read_settings(Source(folder)).pooling, 180, True
    )
    return list(zip(*(pairs.encode(query, document) for document in documents), strict=True))


def their_scores(model, tokenizer, query):
    has_segments = getattr(model.config, "type_vocab_size", 0) > 1
    options = {"padding": True, "truncation": True, "return_token_type_ids": has_segments}
    given = tokenizer([query] * len(DOCUMENTS), DOCUMENTS, return_tensors="pt", **options)
    return model(**given).logits.detach().numpy()


def their_means(model, rows):
    return [model.base_model(torch.tensor([row])).last_hidden_state[0].mean(0).detach() for row in rows]


def rows_of(folder):
    tokenizer, pooling = tank_runtime.load_tokenizer(folder), encoders.read_settings(Source(folder)).pooling
    return [encode_text(tokenizer, pooling, text, cut=180) for text in DOCUMENTS]


@pytest.mark.parametrize("kind", [transformers.AutoModel, transformers.AutoModelForMaskedLM])
@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_are_transformers(family, kind, tmp_path):
    model, _ = write_encoder(tmp_path, family, kind)
    rows = rows_of(tmp_path)
    assert max(map(len, rows)) == 180
    np.testing.assert_allclose(eager(tmp_path, rows), their_means(model, rows), atol=2e-5)


BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("modernbert", BIASES | {"classifier_pooling": "cls", "classifier_activation": "silu"}),
        ("modernbert", {"local_rope_theta": 50.0, "classifier_activation": "gelu_new"}),
    ],
)
def test_scores_are_transformers(family, settings, tmp_path):
    model, tokenizer = write_encoder(tmp_path, family, CLASSIFIER, **settings)
    scores = eager(tmp_path, *pairs_of(tmp_path, "Which fox?", DOCUMENTS))
    np.testing.assert_allclose(scores, their_scores(model, tokenizer, "Which fox?"), atol=5e-5)


def test_a_pair_is_cut_as_transformers_cuts_it(tmp_path):
    (_, tokenizer), rng = write_encoder(tmp_path, "bert", CLASSIFIER), random.Random(0)
    pairs = Pairs(
        tank_runtime.load_tokenizer(tmp_path), encoders.read_settings(Source(tmp_path)).pooling, 99, True
    )
    for _ in range(300):
        query, document, cut = "é" * rng.randint(1, 9), "ü" * rng.randint(1, 9), rng.randint(5, 30)
        wanted = tokenizer([query], [document], truncation=True, max_length=cut, return_token_type_ids=True)
        assert pairs.encode(query, document, cut=cut) == (
            wanted.input_ids[0],
            wanted.token_type_ids[0].index(1),
        )
    # Two long texts must not make an encoding for each pair of their pieces, which would be 10**9 here.
    assert len(pairs.encode("é" * 20_000, "ü" * 20_000, cut=5).ids) == 5


def test_the_layers_after_the_pooling(tmp_path):
    write_encoder(plain := tmp_path / "plain", "bert")
    norm = LayerNorm(20)
    torch.nn.init.normal_(norm.norm.weight), torch.nn.init.normal_(norm.norm.bias)
    layers = [Dense(96, 40), Dense(40, 20, False, torch.nn.GELU()), norm]
    first = [Transformer(str(plain)), Pooling(96, "cls")]
    model = SentenceTransformer(modules=[*first, *layers, Normalize()])
    model.save(str(folder := tmp_path / "embeds"))
    np.testing.assert_allclose(eager(folder, rows_of(folder)), model.encode(DOCUMENTS), atol=2e-5)
    assert folder / "3_Dense/model.safetensors" in Source(folder).files()

    score = Dense(20, 1, activation_function=None, module_output_name="scores")
    model = CrossEncoder(modules=[*first, *layers, score], activation_fn=torch.nn.Identity())
    model.save(str(folder := tmp_path / "reranks"))
    rows, seconds = pairs_of(folder, "Which fox?", DOCUMENTS)
    has_segments = "token_type_ids" in model.tokenizer.model_input_names
    wanted = model.predict([("Which fox?", each) for each in DOCUMENTS])
    np.testing.assert_allclose(
        eager(folder, rows, seconds if has_segments else None)[:, 0], wanted, atol=5e-5
    )

    path = folder / "2_Dense/config.json"
    for change in ({"use_residual": True}, {"activation_function": "os.Tanh"}, {"out_features": 41}):
        path.write_text(json.dumps({"in_features": 96, "out_features": 40} | change))
        with pytest.raises(SourceError, match="2_Dense"):
            sentence_modules.read_dense(folder, 96, True)


@pytest.mark.parametrize(
    ("family", "change", "said"),
    [
        ("bert", {"id2label": {"0": "a", "1": "b"}}, "2 labels"),
        ("bert", {"sbert_ce_default_activation_function": "torch.nn.Tanh"}, "Sigmoid, Identity"),
        ("xlm-roberta", {"auto_map": {"AutoModelForSequenceClassification": "a.B"}}, "own code"),
        ("xlm-roberta", {"pad_token_id": 199}, "no positions"),
        ("mpnet", {"hidden_act": "mish"}, "hidden_act"),
        ("modernbert", {"layer_types": ["full_attention"]}, "layer_types"),
        ("modernbert", {"rope_scaling": {"rope_type": "yarn"}}, "--model-impl transformers"),
        ("modernbert", {"mlp_bias": True}, "lacks layers.0.mlp.Wi.bias"),
    ],
)
def test_refusals(family, change, said, tmp_path):
    write_encoder(folder := tmp_path / "source", family, CLASSIFIER)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(SourceError, match=said):
        tank_export.build(folder, tmp_path / "bundle")


@pytest.mark.parametrize("family", ["modernbert", "distilbert"])
def test_a_compiled_reranker(family, tmp_path):
    """The first is made of tank's ops, and the second is transformers' own code."""
    model, tokenizer = write_encoder(folder := tmp_path / "source", family, CLASSIFIER)
    with tank_runtime.load(tank_export.build(folder, tmp_path / "bundle", target="cpu")) as encoder:
        assert encoder.manifest.module.is_recorded == (family == "modernbert")
        wanted = their_scores(model, tokenizer, "Which fox?")[:, 0]
        np.testing.assert_allclose(encoder.rerank("Which fox?", DOCUMENTS), wanted, atol=1e-4)
