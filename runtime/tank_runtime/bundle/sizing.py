"""How much a step computes and how much memory the KV cache takes, by device."""

from __future__ import annotations

from ..errors import DeviceError
from .manifest import LanguageModel, Manifest, Pool

_GIB = 2**30
_GPU_STEP, _CPU_STEP = 2048, 512
#: A GPU keeps this much for activations, and the pool takes a share of the rest.
_GPU_RESERVE, _GPU_SHARE = 3 * _GIB // 2, 0.85
#: A CPU's memory has other users, and the prefix cache fills whatever it is given.
_CPU_POOL, _CPU_SHARE = 2 * _GIB, 0.5


def on_gpu(manifest: Manifest) -> bool:
    return manifest.compiled is not None and manifest.compiled.runs_on.is_gpu


def step_tokens(manifest: Manifest) -> int:
    """Returns a step's token limit: enough to keep the device busy, and too few to stall decoding."""
    return _GPU_STEP if on_gpu(manifest) else _CPU_STEP


def sequence_bytes(pool: Pool, length: int, step: int) -> int:
    """Returns the most memory that a sequence holds. A windowed pool keeps its window and one step."""
    held = min(length, pool.window + step + pool.page_size) if pool.window else length
    return pool.page_bytes * -(-held // pool.page_size)


def default_pages(
    model: LanguageModel, gpu: bool, free_bytes: int | None, max_batch: int, beside: int = 0
) -> int:
    """Returns how many pages to allocate, page 0 included: at most what `max_batch` full sequences can use.

    A proposer takes `beside` more bytes for each page.
    """
    whole = sum(
        sequence_bytes(pool, model.max_seq_len, _GPU_STEP if gpu else _CPU_STEP) for pool in model.pools
    )
    page_bytes, sequence = model.page_bytes + beside, -(-whole // model.page_bytes)
    if gpu and free_bytes is not None:
        budget = max(_GPU_SHARE * (free_bytes - _GPU_RESERVE), free_bytes / 4)
    else:
        budget = max(_CPU_POOL, (sequence + 1) * page_bytes)
        budget = min(budget, 2 * _CPU_POOL if free_bytes is None else _CPU_SHARE * free_bytes)
    return max(2, min(int(budget) // page_bytes, max_batch * (sequence + 1)))


def check_fits(model: LanguageModel, pages: int, free_bytes: int | None) -> None:
    advice = "Ask for fewer pages (--kv-pages), or build with --kv-dtype fp8."
    require_memory(f"A KV cache of {pages:,} pages", pages * model.page_bytes, free_bytes, advice)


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
