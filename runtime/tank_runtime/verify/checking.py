"""Compares a bundle with a reference, and finds the first layer that is at fault."""

from __future__ import annotations

import gc
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bundle.file_names import MLIR, PARAMETERS, VMFB
from ..bundle.manifest import Manifest
from ..errors import BundleError, OptionError
from ..model import language_model
from .apart import run_apart
from .numbers import centred, overall, row_errors
from .parameters import changed_parameters, edited_files
from .reference import Loss, Reference
from .running import run_probes, run_whole

#: Calibration leaves headroom, so a healthy scale clamps almost nothing.
MOST_SATURATED = 0.01
#: How long an edited VMFB may run: this, and a slow pass over the weights for each token.
_PATIENCE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 20, 5e8


@dataclass(frozen=True)
class Measurement:
    name: str
    prefill: float
    decode: float
    tolerance: float
    finite: bool = True
    saturated: float | None = None

    @property
    def layer(self) -> str:
        return layer_of(self.name)

    @property
    def load(self) -> float:
        """The larger error as a share of the tolerance."""
        return max(self.prefill, self.decode) / self.tolerance if self.finite else math.inf

    @property
    def excess(self) -> str:
        phase, error = ("prefill", self.prefill) if self.prefill > self.tolerance else ("decode", self.decode)
        return f"an error of {error:.2g} in {phase}, where {self.tolerance:.2g} is allowed"


@dataclass(frozen=True)
class Fault:
    #: None if the fault is in no one layer.
    layer: str | None
    message: str


@dataclass(frozen=True)
class Report:
    bundle: str
    target: str
    prompt_tokens: int
    decode_tokens: int
    #: Each op alone, on the reference's inputs.
    ops: list[Measurement]
    #: The bundle's own program: each layer's cached keys and values, and then the logits.
    whole: list[Measurement]
    first_non_finite: str | None
    #: The earliest layer's come first.
    faults: list[Fault]
    losses: tuple[Loss, ...] = ()


def layer_of(name: str) -> str:
    """The layer of a site or a parameter: "token_embd", "blk.N" or "output"."""
    match = re.match(r"blk\.\d+|token_embd", name)
    return match[0] if match else "output"


def check(folder: Path, manifest: Manifest, reference: Reference) -> Report:
    model, outline, arrays = language_model(folder, manifest), reference.outline, reference.arrays
    compiled, target = manifest.compiled, outline.compiled.target
    if not compiled or outline.program != manifest.files[MLIR].checksum or target != compiled.target:
        raise OptionError(f"The reference is of another program or target than {folder}. Record it again.")

    def measure(name: str, errors: NDArray[Any], tolerance: float, share: float | None = None) -> Measurement:
        prefill, decode = map(overall, np.split(errors, [outline.prompt_tokens]))
        return Measurement(name, prefill, decode, tolerance, bool(np.isfinite(errors).all()), share)

    edited, arguments = edited_files(folder, manifest), (folder, manifest, model, outline)
    if VMFB in edited:
        # It runs all the same, since the layer where it goes wrong is worth knowing.
        patience = _PATIENCE_SECONDS + len(outline.tokens) * manifest.weight_bytes / _SLOWEST_BYTES_PER_SECOND
        runs, crash = run_apart(_whole_run, *arguments, seconds=patience)
        if not runs:
            raise BundleError(
                f"{folder / VMFB} was changed after the build and cannot run ({crash}). Build it again."
            )
        logits, cached, greedy = runs[0]
    else:
        logits, cached, greedy = run_whole(*arguments)
    layers = zip(model.cached_layers, cached, arrays["kv"], strict=True)
    drifts = {f"blk.{layer}.kv_cache": row_errors(got, expected) for layer, got, expected in layers}
    # In the references of earlier releases, the last op gives the logits.
    last = "logits" if "logits" in arrays else f"{len(outline.sites) - 1}.out"
    drifts["logits"] = row_errors(centred(logits), centred(arrays[last]))
    whole = [
        measure(*drift, most) for drift, most in zip(drifts.items(), outline.drift_tolerances, strict=True)
    ]

    gc.collect()  # A GPU may have room for the weights only once.
    results = run_probes(folder, manifest, model, reference) if outline.probes else []
    ops = []
    for i, (site, got) in enumerate(zip(outline.sites, results, strict=False)):
        errors = row_errors(got, arrays[f"{i}.out"], arrays[f"{i}.size"])
        if f"{i}.wide" in arrays:
            errors = np.minimum(errors, row_errors(got, arrays[f"{i}.wide"], arrays[f"{i}.size"]))
        ops.append(measure(site.name, errors, site.tolerance, site.saturated))

    in_eager = [
        site.name for i, site in enumerate(outline.sites) if not np.isfinite(arrays[f"{i}.out"]).all()
    ]
    broken = [each.name for each in ops if not each.finite] or in_eager
    non_finite = next(iter(broken or [each.name for each in whole if not each.finite]), None)
    changed = changed_parameters(folder, manifest) if PARAMETERS in edited else []
    faults = [Fault(layer_of(name), f"{name} is not the tensor that the build wrote") for name in changed]
    faults += _overflow_faults(reference)
    if non_finite:
        also = ", in the eager model too" if non_finite in in_eager else ""
        faults.append(
            Fault(layer_of(non_finite), f"{non_finite} is the first tensor that is not finite{also}")
        )
    faults += _op_faults(reference, ops)
    # What the whole program shows is only the consequence of any fault above.
    faults = faults or _drift_faults(whole) + _loss_faults(outline.losses)
    faults.sort(key=lambda fault: _place(fault.layer))
    if not non_finite and (logits[np.arange(len(greedy)), greedy % model.vocab_size] < logits.max(-1)).any():
        faults.append(Fault(None, "greedy sampling did not choose the largest logit"))
    unexplained = [name for name in edited if name != PARAMETERS or not changed]
    faults += [Fault(None, f"{name} was changed after the build") for name in unexplained]
    decoded = len(outline.tokens) - outline.prompt_tokens
    counts = outline.prompt_tokens, decoded
    return Report(str(folder), target, *counts, ops, whole, non_finite, faults, outline.losses)


def _overflow_faults(reference: Reference) -> Iterator[Fault]:
    for site in reference.outline.sites:
        if site.saturated and site.narrow == "f16":  # No scale makes room here, so one value is too many.
            message = (
                f"{site.name} overflows its f16 cache with {100 * site.saturated:.2g}% of its values. "
                "Build with --kv-dtype bf16"
            )
            yield Fault(layer_of(site.name), message)


def _op_faults(reference: Reference, ops: list[Measurement]) -> Iterator[Fault]:
    for site in reference.outline.sites:
        if site.saturated and site.narrow != "f16" and site.saturated > MOST_SATURATED:
            message = f"{site.name} saturates {site.saturated:.1%} of its fp8 values, so a scale is too small"
            yield Fault(layer_of(site.name), message)
    for each in ops:
        if each.finite and each.load > 1:
            yield Fault(each.layer, f"{each.name} has {each.excess}")


def _drift_faults(whole: list[Measurement]) -> list[Fault]:
    for earlier, each in zip(["the embedding", *(each.layer for each in whole)], whole, strict=False):
        if each.load > 1:
            message = (
                f"model.vmfb gives {each.name} {each.excess}; the cause is in this layer or in {earlier}"
            )
            return [Fault(each.layer, message)]
    return []


def _loss_faults(losses: tuple[Loss, ...]) -> list[Fault]:
    return [
        Fault(
            loss.layer,
            f"rounding {loss.name} moves the eager model's logits by {loss.error:.2g}, where "
            f"{loss.tolerance:.2g} is allowed. Build with a wider {loss.option}",
        )
        for loss in losses
        if loss.error > loss.tolerance
    ]


def _whole_run(*arguments: Any) -> Iterator[tuple[NDArray[Any], ...]]:
    yield run_whole(*arguments)


def _place(layer: str | None) -> float:
    if layer and layer.startswith("blk."):
        return int(layer.removeprefix("blk."))
    return -1 if layer == "token_embd" else math.inf
