"""What the scheduler and the cache know about a request."""

from __future__ import annotations

from array import array

from .pictures import PromptPictures

#: More tokens than any sequence has.
ENDLESS = 2**31


class Group:
    """The sequences of one request."""

    __slots__ = ("running",)

    def __init__(self) -> None:
        self.running = 0


class Sequence:
    """A list of tokens, and the pages that hold the state of the first `computed` of them."""

    __slots__ = (
        "adapter", "arrival", "cache_salt", "cached_tokens", "capacity", "computed", "first_wanted", "group",
        "keys", "limit", "losses", "pages", "pending_proposals", "pending_row", "pictures", "tokens",
        "valid_until", "wants_logits",
    )  # fmt: skip

    def __init__(self, tokens: list[int], adapter: int = -1, cache_salt: bytes = b"") -> None:
        self.tokens, self.adapter, self.cache_salt = tokens, adapter, cache_salt
        self.pictures: PromptPictures | None = None
        #: The length at which the sequence ends.
        self.limit = ENDLESS
        #: The output row in which the device is drawing its next token, or None.
        self.pending_row: int | None = None
        #: How many proposals that step checks. Each that is accepted adds one more token.
        self.pending_proposals = 0
        #: The caller wants a result for each position from this one on, so no cache can supply them.
        self.first_wanted = ENDLESS
        #: Whether those results are logits, of which a step makes only a limited number.
        self.wants_logits = False

        self.arrival = 0
        #: How often a stage has ended while the sequence ran.
        self.losses = 0
        #: The caller may replace this with a shared group before it adds the sequence.
        self.group = Group()
        #: How many tokens the prefix cache supplied when the sequence first ran. None until then.
        self.cached_tokens: int | None = None

        #: The id of each part of each page, with 0 for a part that has been given back.
        self.pages = array("i")
        #: How many positions those pages have room for, and how many are filled.
        self.capacity = self.computed = 0
        #: If the sequence grows longer than this, all its state has to be computed again.
        self.valid_until = ENDLESS
        #: For each full page, a hash of everything that its content depends on.
        self.keys: list[bytes] = []
