"""Refuses a request that is valid in itself, but that this model or its cache cannot serve."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import checks
from ..errors import RequestError
from .request import Request
from .state.pictures import PromptPictures

if TYPE_CHECKING:
    from ..device.session import Session


@dataclass(frozen=True)
class Limits:
    session: Session
    context: int
    pages: int
    adapter_slots: int
    has_tokenizer: bool

    def checked_prompt(self, request: Request) -> tuple[list[int], PromptPictures | None]:
        """Checks the whole request. Returns a copy of its prompt, and where its pictures are."""
        model = self.session.model
        tokens, pictures = self._with_fillers(request) if request.pictures else (request.prompt, None)
        prompt: list[int] = checks.token_ids("The prompt", tokens, model.vocab_size).tolist()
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
        if request.stop and not self.has_tokenizer:
            raise RequestError("This bundle has no tokenizer, so it cannot look for stop strings.")
        return prompt, pictures

    def _with_fillers(self, request: Request) -> tuple[Any, PromptPictures]:
        """The token that stands for a picture's square may be outside the language model's vocabulary."""
        if not (tower := self.session.model.tower):
            raise RequestError("This model reads no pictures.")
        if not self.session.tower:
            raise RequestError("Pictures need tank's kernels, and this bundle was compiled without them.")
        limit = max(self.session.model.vocab_size, tower.token_id + 1)
        tokens = checks.token_ids("The prompt", request.prompt, limit).copy()
        pictures = PromptPictures(tower, tokens, request.pictures)
        for span in pictures.spans:
            tokens[span.positions] = tower.filler_id
        return tokens, pictures
