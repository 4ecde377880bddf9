"""What a server is started with."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ..bundle.sampling import SamplingDefaults
from ..placement.options import DeviceOptions


@dataclass(frozen=True)
class Settings:
    bundle: Path
    #: What requests call the model without an adapter.
    name: str
    adapters: dict[str, Path] = field(default_factory=dict)
    kv_pages: int | None = None
    threads: int | None = None
    max_batch: int = 256
    #: How many sequences are accepted beyond `max_batch`.
    max_queue: int = 1024
    prefix_cache: bool = True
    speculate: str | Path | None = None
    draft_tokens: int | None = None
    #: Whether clients with different keys and end users share the prefix cache.
    share_prefix_cache: bool = False
    #: The defaults for what a request leaves out. None takes the model's own.
    sampling: SamplingDefaults | None = None
    placement: DeviceOptions = field(default_factory=DeviceOptions)
    #: How many processes of a Ray cluster share the layers of each replica.
    stages: int = 1
    #: The hosts from which pictures may be fetched.
    allowed_media_domains: tuple[str, ...] = ()
