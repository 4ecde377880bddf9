"""What the replies of all protocols share."""

from __future__ import annotations

import abc
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...bundle.dense import Dense, through
from ...engine import Generation
from ...text.messages import Json
from ...text.tokenization.tokenizer import Tokenizer
from ..backend import Usage
from ..requests.planning import Plan

#: A padded event's length is a multiple of this, so that it says little about the tokens in it.
_PADDED_BYTES = 128


@dataclass(frozen=True)
class Job:
    plan: Plan
    #: There are `plan.body.n` for each prompt, one prompt after another.
    generations: list[Generation]
    tokenizer: Tokenizer | None
    #: If log-probabilities are asked for, an unstarted copy of each generation for its `Alignment`.
    twins: Sequence[Generation] = ()
    #: An encoder has no generations, and gives these at once.
    encoded: NDArray[np.float32] | None = None
    #: These layers follow the pooling of a language model.
    dense: Sequence[Dense] = ()

    def vectors(self) -> NDArray[np.float32] | None:
        """Returns an embedding or a score for each prompt, or None until all are there."""
        if self.encoded is not None or not all(each.finish_reason for each in self.generations):
            return self.encoded
        if failed := next((each.error for each in self.generations if each.error), None):
            raise failed
        return through(self.dense, np.array([each.embedding for each in self.generations], np.float32))

    @property
    def usage(self) -> Usage:
        cached = sum(each.cached_tokens or 0 for each in self.generations[:: self.plan.body.n])
        new = sum(len(each.tokens) - each.prompt_length for each in self.generations)
        return Usage(sum(map(len, self.plan.prompts)), cached, new)


class BaseReply(abc.ABC):
    #: Whether `read` has given everything, and whether it has more to give at once.
    finished = behind = False
    #: Once it has finished, the whole reply as JSON if the client asked to have it stored.
    to_store = b""

    @abc.abstractmethod
    def read(self) -> bytes:
        """Returns the next piece, which may be empty: a stream's new events, or some of a whole reply."""


def event(value: Json, padded: bool = False) -> bytes:
    """Returns a server-sent event, named after the value's `type` if it has one."""
    data = msgspec.json.encode(value)
    if padded:
        padding = secrets.token_hex(_PADDED_BYTES)[: -len(data) % _PADDED_BYTES]
        data = b'%b,"obfuscation":"%b"}' % (data[:-1], padding.encode())
    return (b"event: %b\n" % value["type"].encode() if "type" in value else b"") + b"data: %b\n\n" % data


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


def thought_tokens(generation: Generation) -> int:
    return generation.detokenizer.thought_tokens if generation.detokenizer else 0
