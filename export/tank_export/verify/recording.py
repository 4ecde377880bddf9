"""Runs the eager model on a text, and keeps what each op gave."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sharktank_like import ops
from sharktank_like.layers import Experts, Numerics, Observer
from sharktank_like.model.checkpoint import Checkpoint
from sharktank_like.model.eager import fresh_step
from sharktank_like.model.transformer import Transformer
from sharktank_like.progress import progress
from sharktank_like.tensor_names import INPUT_SCALE
from tank_runtime.bundle import sizing
from tank_runtime.bundle.file_names import MLIR, PARAMETERS, TOKENIZER
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.bundle.manifest import LanguageModel, Pool
from tank_runtime.errors import BundleError, OptionError, SourceError
from tank_runtime.files.textfiles import read_text
from tank_runtime.model import language_model
from tank_runtime.text.tokenization.loading import load_tokenizer
from tank_runtime.verify.numbers import cache_by_token, centred, lengths, overall, row_errors
from tank_runtime.verify.reference import Loss, Outline, Probe, Reference, Site

from ..building.calibration import BUILT_IN_TEXT
from ..compiler import describe_build, parse
from ..lowering.graph import read_entry_points
from ..targets import find_target
from ..tolerances import LARGEST_LOSS, drift_tolerance, input_formats, op_tolerance, saturated_share
from .probes import compile_probes, observed_calls
from .weights import own_weights, source_weights

#: Decoding then starts a new page, with pages of up to 64 tokens.
_PROMPT_TOKENS, _DECODE_TOKENS = 62, 4
#: The reference's attention holds every score at once.
_MOST_TOKENS = 4096


def record(
    folder: Path,
    against: str | None,
    repeated: Mapping[str, Any],
    prompt: str | None,
    prompt_tokens: int | None,
    decode_tokens: int | None,
) -> Reference:
    manifest = read_manifest(folder)
    model, compiled, gpu = language_model(folder, manifest), manifest.compiled, sizing.on_gpu(manifest)
    assert compiled is not None
    for name in (MLIR, PARAMETERS):
        if not (folder / name).is_file():
            raise BundleError(f"{folder} has no {name}. Build it from a checkpoint with `tank build`.")
    tokens, prompt_tokens = _tokens(folder, model, prompt, prompt_tokens, decode_tokens or _DECODE_TOKENS)
    step = next(entry for entry in read_entry_points(parse(folder / MLIR).operation) if entry.name == "step")
    used = {getattr(value, "parameter", "") for call in step.calls for value in call.operands.values()}
    checkpoint, *uncast = (
        source_weights(against, manifest, repeated) if against else [own_weights(folder, manifest, used)]
    )
    # An export for a CPU may have been compiled for a GPU, whose kernels do not round to int8.
    int8_inputs = "packed_inputs" in manifest.options and not (gpu and compiled.tuned)
    numerics = Numerics(str(manifest.options["dtype"]), model.pools[0].dtype, model.page_size, int8_inputs)

    recorder = _Recorder(gpu)
    with progress("Running the eager model", (3 + len(uncast)) * len(observed_calls(step)), "op") as bar:

        def observe(*call: Any) -> None:
            recorder.add(*call)
            bar.update()

        def run_unrounded(weights: Checkpoint, kv_dtype: str = "f32") -> list[Any]:
            types = Numerics("f32", kv_dtype, numerics.page_size)
            return _run(
                _with_unquantized_inputs(weights), types, model.pools, tokens, lambda *_: bar.update()
            )

        rounded, unrounded = (
            _run(checkpoint, numerics, model.pools, tokens, observe),
            run_unrounded(checkpoint),
        )
        kv_dtype, dtype = numerics.kv_dtype, numerics.dtype
        cached = unrounded if kv_dtype == "f32" else run_unrounded(checkpoint, kv_dtype)
        # Each pair of runs differs in one choice.
        choices = [("the KV cache", kv_dtype, "--kv-dtype", cached, unrounded)]
        if fp8 := recorder.input_format:
            choices.append(("the linears' inputs", fp8, "--quant, such as fp8-weight", rounded, cached))
        elif int8_inputs:
            choices.append(("the linears' inputs", "int8", "--dtype, such as f32", rounded, cached))
        else:
            choices.append(("the activations", dtype, "--dtype", rounded, cached))
        choices += [("the weights", dtype, "--dtype", unrounded, run_unrounded(source)) for source in uncast]
        losses = tuple(_loss(model.cached_layers, *choice) for choice in choices if choice[1] != "f32")
    if recorder.outputs != [call.op.outputs()["out"] for call in observed_calls(step)]:
        raise SourceError(f"{folder / MLIR} has other ops than {against or 'its parameter file'} calls for.")
    noises = [overall(row_errors(*pair)) for pair in zip(rounded, unrounded, strict=True)]
    drifts = tuple(drift_tolerance(noise, numerics.dtype, gpu) for noise in noises)
    if checkpoint.config.routers:
        other = _run(checkpoint, numerics, model.pools, tokens, _swapping_near_ties(checkpoint, drifts))
        phases = (np.split(row_errors(*pair), [prompt_tokens]) for pair in zip(other, rounded, strict=True))
        ties = zip(noises, (max(map(overall, errors)) for errors in phases), strict=True)
        drifts = tuple(drift_tolerance(noise, numerics.dtype, gpu, moved) for noise, moved in ties)

    arrays = recorder.arrays | {"kv": np.stack(rounded[:-1]), "logits": rounded[-1].astype(np.float32)}
    probes: tuple[Probe, ...] = ()
    if compiled.tuned:
        target = find_target(compiled.target)
        probes, vmfb = compile_probes(step, [site.name for site in recorder.sites], target)
        arrays["probes"], compiled = np.frombuffer(vmfb, np.uint8), describe_build(target, tuned=True)
    program, sites = manifest.files[MLIR].checksum, tuple(recorder.sites)
    outline = Outline(tuple(tokens), prompt_tokens, program, sites, drifts, probes, compiled, losses)
    return Reference(outline, arrays)


def _swapping_near_ties(checkpoint: Checkpoint, drifts: tuple[float, ...]) -> Observer:
    """Makes each router take its runner-up, wherever a correct program that has drifted so far might."""
    layers = {each.router.name: each for each in checkpoint.config.network.each(Experts)}
    cached = checkpoint.config.network.cached_layers

    def observe(site: str, op: ops.Op, operands: dict[str, Any], logits: Any) -> None:
        if site in layers and (chosen := layers[site].routing.chosen) < logits.shape[1]:
            values, ids = (each[:, -2:] for each in logits.topk(chosen + 1))
            near = (
                values[:, :1] - values[:, 1:]
                < drifts[bisect.bisect_left(cached, layers[site].layer)] * logits.std(1, keepdim=True) / 2
            )
            # An exact tie goes by index, so the two have to be set apart.
            swapped = values.flip(1) + torch.tensor([0, 1e-5]) * values.abs()
            logits.scatter_(1, ids, torch.where(near, swapped, values))

    return observe


def _loss(layers: list[int], what: str, dtype: str, option: str, narrow: list[Any], exact: list[Any]) -> Loss:
    """Compares two runs. A layer's loss shows in the next one's keys and values, or in the logits."""
    errors = np.nan_to_num([overall(row_errors(*pair)) for pair in zip(narrow, exact, strict=True)], nan=1.0)
    allowed = LARGEST_LOSS[dtype]
    first = max(int(np.argmax(errors > allowed)) - 1, 0)
    layer = f"blk.{layers[first]}" if errors[-1] > allowed else None
    return Loss(f"{what} to {dtype}", float(errors[-1]), allowed, layer, option)


class _Recorder:
    def __init__(self, gpu: bool) -> None:
        self.gpu = gpu
        self.sites: list[Site] = []
        self.outputs: list[Any] = []
        self.arrays: dict[str, Any] = {}
        #: If any linear rounds its input to fp8, this is the format.
        self.input_format: str | None = None

    def add(self, name: str, op: ops.Op, operands: dict[str, Any], result: Any) -> None:
        if op.is_free_torch:
            return
        out, index = result[0] if isinstance(result, tuple) else result, len(self.sites)
        tolerance, kind = op_tolerance(op, self.gpu), op.outputs()["out"]
        values = out.float().numpy()
        size = lengths(values)
        if "residual" in operands:
            # A large residual would hide an error in what is added to it. The sum's own rounding is allowed.
            added = lengths((out.float() - operands["residual"].float()).numpy())
            size = added + size * torch.finfo(out.dtype).eps / tolerance
        self.arrays |= {f"{index}.out": values, f"{index}.size": size}
        if isinstance(op, ops.Linear | ops.Experts) and (fp8 := input_formats(op) - {"int8"}):
            self.input_format = fp8.pop()
            if self.gpu:
                self.arrays[f"{index}.wide"] = op.with_wide_inputs().reference(**operands).float().numpy()
        narrow = "f16" if isinstance(op, ops.PagedAttention) and op.cache.dtype == "f16" else "fp8"
        self.sites.append(Site(name, kind.dtype, tolerance, saturated_share(op, operands), narrow))
        self.outputs.append(kind)


@torch.no_grad()
def _run(
    checkpoint: Checkpoint, numerics: Numerics, pools: tuple[Pool, ...], tokens: list[int], observer: Observer
) -> list[Any]:
    """Returns each layer's cached keys and values, and then the centred logits. Weights are not kept."""
    model = Transformer(checkpoint, numerics, lambda name: checkpoint.tensors[name].load(), observer)
    step = fresh_step(model, tokens)
    logits = model.forward(step).numpy()
    return [*cache_by_token(step.pools[0][1:].float().numpy(), pools, len(tokens)), centred(logits)]


def _with_unquantized_inputs(checkpoint: Checkpoint) -> Checkpoint:
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.endswith(INPUT_SCALE)}
    formats = {name: replace(form, activations="wide") for name, form in checkpoint.formats.items()}
    return replace(checkpoint, tensors=tensors, formats=formats)


def _tokens(
    folder: Path, model: LanguageModel, prompt: str | None, prefilled: int | None, decoded: int
) -> tuple[list[int], int]:
    """Returns the tokens to run, and how many are prefilled. The built-in text follows the prompt."""
    longest, own = min(model.max_seq_len, _MOST_TOKENS), 0
    if TOKENIZER in read_manifest(folder).files:
        tokenizer, text = load_tokenizer(folder), read_text(BUILT_IN_TEXT)
        start, filler = tokenizer.encode(prompt or "", add_special_tokens=True), tokenizer.encode(text)
        own = len(start) if prompt else 0
    elif prompt is not None:
        raise OptionError(f"{folder} has no tokenizer, so it cannot run --prompt.")
    else:
        start, filler = [], []
    prefilled = prefilled or own or max(1, min(_PROMPT_TOKENS, longest - decoded))
    if (count := prefilled + decoded) > longest:
        raise OptionError(f"This run has {count} tokens, and can have {longest}. Give fewer --prompt-tokens.")
    filler = filler or np.random.default_rng(0).integers(model.vocab_size, size=count).tolist()
    tokens = (start + filler * (count // len(filler) + 1))[:count]
    if max(tokens) >= model.vocab_size:
        raise BundleError(f"The tokenizer of {folder} gives the id {max(tokens)}, which the model lacks.")
    return tokens, prefilled
