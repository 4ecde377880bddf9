"""A report as one HTML page, with its plots as inline SVG."""

from __future__ import annotations

import math
from pathlib import Path

import jinja2

from ..checking import MOST_SATURATED, Report

#: The powers of ten at the bottom and the top of each plot.
_LOWEST, _HIGHEST = -8, 1


def render_page(report: Report) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    powers = range(_LOWEST, _HIGHEST + 1)
    return template.render(report=report, depth=_depth, powers=powers, most_saturated=MOST_SATURATED)


def _depth(value: float) -> float:
    """How far down a logarithmic axis `value` is, from 0 to 1. What is not finite is at the top."""
    power = math.log10(max(value, 10.0**_LOWEST)) if math.isfinite(value) else _HIGHEST
    return (_HIGHEST - min(power, _HIGHEST)) / (_HIGHEST - _LOWEST)
