"""Refuses a request that is valid in itself, but that this model or its cache cannot serve."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .. import checks
from ..errors import RequestError
from .request import Request

if TYPE_CHECKING:
    from ..device.session import Session


@dataclass(frozen=True)
class Limits:
    session: Session
    context: int
    pages: int
    adapter_slots: int
    has_tokenizer: bool

    def checked_prompt(self, request: Request) -> list[int]:
        """Checks the whole request, and returns a copy of its prompt."""
        model = self.session.model
        prompt: list[int] = checks.token_ids("The prompt", request.prompt, model.vocab_size).tolist()
        if len(prompt) + (0 if request.max_tokens == 0 else 1) > self.context:
            limit, remedy = "this bundle's context", "build with a larger --max-seq-len"
            if self.context < model.max_seq_len > len(prompt):
                limit, remedy = f"a KV cache of {self.pages:,} pages", "raise kv_pages (--kv-pages)"
            raise RequestError(
                f"The prompt is too long: it has {len(prompt):,} tokens, and {limit} holds {self.context:,}, "
                f"the reply included. Shorten it, or {remedy}."
            )
        if request.adapter >= self.adapter_slots:
            raise RequestError(f"There is no adapter in slot {request.adapter}.")
        for name, tokens in (("logit_bias", request.logit_bias), ("stop_token_ids", request.stop_token_ids)):
            if (largest := max(tokens, default=0)) >= model.vocab_size:
                raise RequestError(
                    f"{name} holds {largest}, but token ids run from 0 to {model.vocab_size - 1}."
                )
        for what, used, entry in (
            ("min_p", request.min_p, "trim"),
            ("An embedding", request.pooling, "hidden"),
        ):
            if used and entry not in self.session.entry_points:
                raise RequestError(f"{what} needs a bundle of this release. Run `tank build BUNDLE -o NEW`.")
        if request.pictures and not model.tower:
            raise RequestError("This model reads no pictures.")
        if request.stop and not self.has_tokenizer:
            raise RequestError("This bundle has no tokenizer, so it cannot look for stop strings.")
        return prompt
