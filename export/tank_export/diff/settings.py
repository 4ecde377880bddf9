"""Compares two trees of settings, as JSON holds them."""

from __future__ import annotations

from typing import Any

from .structure import Difference, clipped

_SHOWN = 40


def compare_settings(first: Any, second: Any, path: str = "") -> list[Difference]:
    if first == second:
        return []
    if isinstance(first, dict) and isinstance(second, dict):
        prefix = f"{path}." if path else ""
        trees = ((first.get(key), second.get(key), f"{prefix}{key}") for key in first | second)
        return [difference for tree in trees for difference in compare_settings(*tree)]
    texts = ["nothing" if value is None else repr(value) for value in (first, second)]
    same = next((i for i, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    start = max(0, same - _SHOWN // 2)
    return [Difference(" -> ".join(clipped(text, start, _SHOWN) for text in texts), [path])]
