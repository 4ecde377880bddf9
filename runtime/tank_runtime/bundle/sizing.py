"""How much a step computes and how much memory the KV cache takes, by device."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import DeviceError
from .manifest import LanguageModel, Manifest, Pool

_GIB = 2**30
_GPU_STEP, _CPU_STEP = 2048, 512
#: A step that copies experts from the host takes about as long whatever its rows, so it gets many.
_STREAMING_STEP = 8192
#: Pinned memory cannot be swapped, so some of the host's is left for everything else.
PINNED_SHARE = 0.9
#: A GPU keeps this much for activations, and the pool takes a share of the rest.
_GPU_RESERVE, _GPU_SHARE = 3 * _GIB // 2, 0.85
#: Each of a step's tensors has a buffer of at least a megabyte, however small the model.
_SMALL_BUFFERS = 32 << 20
#: A CPU's memory has other users, and the prefix cache fills whatever it is given.
_CPU_POOL, _CPU_SHARE = 2 * _GIB, 0.5


class Room(NamedTuple):
    """The memory that one device has left for the cache, and what a page takes of it."""

    is_gpu: bool
    #: None where the system does not say.
    free: int | None
    page_bytes: int


def on_gpu(manifest: Manifest) -> bool:
    return manifest.compiled is not None and manifest.compiled.runs_on.is_gpu


def step_tokens(manifest: Manifest) -> int:
    return step_size(on_gpu(manifest))


def step_size(gpu: bool, streams_experts: bool = False) -> int:
    """Returns a step's token limit: enough to keep the device busy, and too few to stall decoding."""
    return _CPU_STEP if not gpu else _STREAMING_STEP if streams_experts else _GPU_STEP


def activation_bytes(model: LanguageModel, step: int) -> int:
    """Estimates what a GPU needs for a step's rows, and for the logits of a full batch."""
    return min(_GPU_RESERVE, _SMALL_BUFFERS + 64 * step * model.width + 3 * 256 * 4 * model.vocab_size)


def gpu_cache_bytes(free: int) -> float:
    return max(_GPU_SHARE * (free - _GPU_RESERVE), free / 4)


def longest_chunk(model: LanguageModel, pages: int, step: int) -> int:
    """A chunk of a prompt takes only a share of the pool, so that a window pays in a small one too."""
    whole = model.tower.most_tokens if model.tower and model.tower.two_way else 1
    return max(whole, min(step, (pages - 1) * model.page_size // (2 if step >= _STREAMING_STEP else 4)))


def longest_sequence(model: LanguageModel, pages: int, step: int) -> int:
    def needs(length: int) -> int:
        return sum(sequence_bytes(pool, length, longest_chunk(model, pages, step)) for pool in model.pools)

    return bisect.bisect_right(range(model.max_seq_len + 1), (pages - 1) * model.page_bytes, key=needs) - 1


def sequence_bytes(pool: Pool, length: int, step: int) -> int:
    """Returns the most memory that a sequence holds. A windowed pool keeps its window and one step."""
    held = min(length, pool.window + step + pool.page_size) if pool.window else length
    return pool.page_bytes * -(-held // pool.page_size)


def pages_in(model: LanguageModel, rooms: Sequence[Room], max_batch: int, step: int, beside: int = 0) -> int:
    """Returns how many pages to allocate, page 0 included: at most what `max_batch` full sequences can use.

    A proposer takes `beside` more bytes for each page, in the last room.
    """
    whole = sum(sequence_bytes(pool, model.max_seq_len, step) for pool in model.pools)
    sequence = -(-whole // model.page_bytes)
    pages = max_batch * (sequence + 1)
    for gpu, free, page_bytes in (*rooms[:-1], rooms[-1]._replace(page_bytes=rooms[-1].page_bytes + beside)):
        if gpu and free is not None:
            budget = gpu_cache_bytes(free)
        else:
            budget = max(_CPU_POOL, (sequence + 1) * page_bytes)
            budget = min(budget, 2 * _CPU_POOL if free is None else _CPU_SHARE * free)
        pages = min(pages, int(budget) // max(page_bytes, 1))
    return max(2, pages)


def check_fits(pages: int, rooms: Sequence[Room]) -> None:
    advice = "Ask for fewer pages (--kv-pages), or build with --kv-dtype fp8."
    for room in rooms:
        require_memory(f"A KV cache of {pages:,} pages", pages * room.page_bytes, room.free, advice)


def require_memory(what: str, need: int, free_bytes: int | None, advice: str) -> None:
    """Call this before allocating. `free_bytes` is None where the system does not say."""
    if free_bytes is not None and need > free_bytes:
        raise DeviceError(
            f"{what} needs {format_bytes(need)}, and the device has {format_bytes(free_bytes)} free. {advice}"
        )


def format_bytes(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count} B"
