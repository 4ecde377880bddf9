"""Progress bars, on standard error."""

from __future__ import annotations

import sys

from tqdm import tqdm


def progress(title: str, total: int, unit: str) -> tqdm:
    """A bar that appears once the work has taken a second. In a log it is redrawn only now and then."""
    interval = 0.2 if sys.stderr.isatty() else 10.0
    return tqdm(desc=title, total=total, unit=unit, unit_scale=unit == "B", delay=1, mininterval=interval)
