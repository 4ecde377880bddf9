"""OpenAI's /v1/embeddings."""

from __future__ import annotations

import base64
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from ...embedding import encode_text, finish_vectors
from ...embedding.vectors import check_embeds
from ...text.messages import Json
from ..errors import ApiError
from ..replies.base import BaseReply, Job
from ..requests.bodies import Body, Owned
from ..requests.fields import parse
from ..requests.planning import Plan, Planner, as_prompts

MOST_INPUTS = 2048
#: One piece of a reply has about this many numbers.
_PIECE = 1 << 16
_Format = Literal["float", "base64"]
_Size = Annotated[int, Meta(ge=1)]


class EmbeddingsBody(Owned, kw_only=True):
    unsupported: ClassVar[Json] = {"truncate_prompt_tokens": None, "add_special_tokens": True}

    input: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    model: str | None = None
    dimensions: _Size | None = None
    encoding_format: _Format = "float"
    #: This names one of the model's own prompts, such as "query".
    prompt_name: str | None = None


class _EmbeddingRequest(Body, kw_only=True):
    dimensions: int | None
    encoding_format: _Format


def read(raw: bytes) -> EmbeddingsBody:
    return parse(raw, EmbeddingsBody)


def plan(planner: Planner, body: EmbeddingsBody) -> Plan:
    pooling, inputs = planner.facts.pooling, as_prompts(body.input)
    check_embeds(pooling)
    wanted = _EmbeddingRequest(
        cache_salt=body.cache_salt, dimensions=body.dimensions, encoding_format=body.encoding_format
    )
    plan = Plan(wanted, planner.model_name(body.model), [], 0, pooling=pooling, end_user=body.end_user)
    if len(inputs) > MOST_INPUTS:
        raise ApiError(400, f"A request may have at most {MOST_INPUTS:,} inputs.", "input")
    for given in inputs:
        if isinstance(given, str):
            given = encode_text(planner.tokenizer, pooling, given, body.prompt_name, pooling.max_seq_len)
        plan.prompts.append(planner.token_array(given, "input", has_reply=False))
    return plan


class Reply(BaseReply):
    def __init__(self, job: Job) -> None:
        self._job, self._sent = job, 0
        self._vectors: NDArray[np.float32] | None = None

    def read(self) -> bytes:
        plan, wanted = self._job.plan, self._job.plan.body
        assert isinstance(wanted, _EmbeddingRequest) and plan.pooling
        if self._vectors is None:
            self._vectors = self._job.vectors()
        if self._vectors is None:
            return b""
        width, start = len(self._vectors[0]), self._sent
        if (wanted.dimensions or 0) > width:
            raise ApiError(
                400, f"dimensions may be at most {width}, which is all this model has.", "dimensions"
            )
        rows = self._vectors[start : start + 1 + _PIECE // width, : wanted.dimensions]
        data = [
            {"object": "embedding", "index": index, "embedding": _written(row, wanted.encoding_format)}
            for index, row in enumerate(finish_vectors(rows, plan.pooling), start)
        ]
        self._sent += len(data)
        self.behind, self.finished = True, self._sent == len(self._vectors)
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, plan.prompts)))
        opening = (
            msgspec.json.encode({"object": "list", "model": plan.model, "usage": usage})[:-1] + b',"data":['
        )
        tail = b"]}" if self.finished else b""
        return (b"," if start else opening) + msgspec.json.encode(data)[1:-1] + tail


def _written(vector: NDArray[np.float32], form: _Format) -> object:
    return vector.tolist() if form == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()
