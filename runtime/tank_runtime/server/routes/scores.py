"""vLLM's /v1/score and /v1/rerank. A reranker reads each pair, and a model for embeddings gives cosines."""

# msgspec gives each struct its own empty default.
# ruff: noqa: RUF012

from __future__ import annotations

import itertools
import time
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from ...bundle.dense import sigmoid
from ...embedding.texts import Pairs, encode_text
from ...embedding.vectors import finish_vectors, similarities
from ...text.messages import Json, unsupported
from ..errors import ApiError
from ..replies.base import BaseReply, Job, new_id
from ..requests.bodies import Body, Count, Length, Owned
from ..requests.fields import parse
from ..requests.planning import Plan, Planner
from .embeddings import MOST_INPUTS


class _Document(Struct):
    """Jina's and Cohere's clients may wrap a text in this."""

    text: str


_Texts = str | Annotated[list[str | _Document], Meta(min_length=1, max_length=MOST_INPUTS)]


class _Scoring(Owned, kw_only=True):
    unsupported: ClassVar[Json] = {
        "truncation_side": "right",
        "chat_template_kwargs": {},
        "rank_fields": None,
    }

    model: str | None = None
    #: Each pair is cut to this length, and with 0 or -1 to what the model takes.
    truncate_prompt_tokens: Length = -1
    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0
    use_activation: bool = True
    #: It takes the place of the model's own, in the prompt of a reranker such as Qwen3's.
    instruction: str | None = None


class RerankBody(_Scoring, kw_only=True):
    query: str
    documents: _Texts
    top_n: Count = 0
    return_documents: bool = True


class ScoreBody(_Scoring, kw_only=True):
    """vLLM has had several names for the two sides."""

    queries: _Texts | None = None
    text_1: _Texts | None = None
    data_1: _Texts | None = None
    documents: _Texts | None = None
    items: _Texts | None = None
    text_2: _Texts | None = None
    data_2: _Texts | None = None


class _ScoringRequest(Body, kw_only=True):
    use_activation: bool
    #: For a model that embeds, this many of the prompts are queries, and the documents follow.
    queries: int = 0
    #: A reply to /v1/rerank has this many results.
    top_n: int | None = None
    documents: list[str] = []


def read_rerank(raw: bytes) -> RerankBody:
    return parse(raw, RerankBody)


def read_score(raw: bytes) -> ScoreBody:
    return parse(raw, ScoreBody)


def plan_rerank(planner: Planner, body: RerankBody) -> Plan:
    documents = _listed(body.documents)
    returned = documents if body.return_documents else []
    return _plan(
        planner, body, [body.query], documents, top_n=body.top_n or len(documents), documents=returned
    )


def plan_score(planner: Planner, body: ScoreBody) -> Plan:
    sides = []
    for names in (("queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2")):
        given = [value for name in names if (value := getattr(body, name)) is not None]
        if len(given) != 1:
            raise ApiError(400, f"Send exactly one of {', '.join(names)}.", names[0])
        sides.append(_listed(given[0]))
    queries, documents = sides
    if len(queries) not in (1, len(documents)):
        raise ApiError(400, "Send one query, or one for each document.", "queries")
    return _plan(planner, body, queries, documents)


def _listed(given: str | list[str | _Document]) -> list[str]:
    return (
        [given]
        if isinstance(given, str)
        else [each if isinstance(each, str) else each.text for each in given]
    )


def _plan(planner: Planner, body: _Scoring, queries: list[str], texts: list[str], /, **reply: Any) -> Plan:
    facts, name = planner.facts, planner.model_name(body.model)
    if not facts.scores:
        raise ApiError(400, "This model is neither a reranker nor saved for embeddings.", "model")
    pooling, tokenizer = facts.pooling, planner.tokenizer
    pairs = Pairs(tokenizer, pooling, facts.context, facts.is_encoder or not pooling.reranks)
    queries, texts = (
        [pairs.shortened(text, most) for text in side] if most else side
        for side, most in ((queries, body.max_tokens_per_query), (texts, body.max_tokens_per_doc))
    )
    cut = (
        min(body.truncate_prompt_tokens, pairs.longest) if body.truncate_prompt_tokens > 0 else pairs.longest
    )
    wanted = _ScoringRequest(cache_salt=body.cache_salt, use_activation=body.use_activation, **reply)
    plan = Plan(wanted, name, [], 0, pooling=pooling, end_user=body.end_user)
    if pooling.reranks:
        for query, text in zip(itertools.cycle(queries), texts, strict=False):
            ids, second = pairs.encode(query, text, body.instruction, cut)
            plan.prompts.append(planner.token_array(ids, "documents", has_reply=False))
            plan.second_texts.append(second)
        return plan
    if body.instruction is not None:
        raise unsupported("instruction", "With a model for embeddings, instruction")
    wanted.queries = len(queries)
    for text in (*queries, *texts):
        ids = encode_text(tokenizer, pooling, text, None, cut)
        plan.prompts.append(planner.token_array(ids, "documents", has_reply=False))
    return plan


class Reply(BaseReply):
    def __init__(self, job: Job) -> None:
        self._job = job

    def read(self) -> bytes:
        plan, wanted = self._job.plan, self._job.plan.body
        assert isinstance(wanted, _ScoringRequest) and plan.pooling
        if (pooled := self._job.vectors()) is None:
            return b""
        vectors = finish_vectors(pooled, plan.pooling)
        if wanted.queries:
            scores = similarities(vectors[: wanted.queries], vectors[wanted.queries :])
        else:
            scores = vectors[:, 0]
        # A sigmoid may round several scores to 1, so the order comes from the raw ones.
        order = np.argsort(-scores, kind="stable")[: wanted.top_n].tolist()
        shown = (sigmoid(scores) if plan.pooling.sigmoid and wanted.use_activation else scores).tolist()
        self.finished, usage = (
            True,
            dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, plan.prompts))),
        )
        if wanted.top_n is None:
            data = [{"index": i, "object": "score", "score": score} for i, score in enumerate(shown)]
            reply = {"id": new_id("score-"), "object": "list", "created": int(time.time()), "data": data}
            usage["completion_tokens"] = 0
        else:
            results: list[Json] = [{"index": i, "relevance_score": shown[i]} for i in order]
            for result in results if wanted.documents else ():
                result["document"] = {"text": wanted.documents[result["index"]]}
            reply = {"id": new_id("rerank-"), "results": results}
        return msgspec.json.encode(reply | {"model": plan.model, "usage": usage})
