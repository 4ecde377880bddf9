"""Builds a toy of every causal language model in transformers, and compares its bundle with transformers.

Each toy goes through `--model-impl transformers`, even if tank has a family for it. Three sequences are
prefilled as a ragged batch and then decoded from the cache, beyond the window. It exits with 1 if a bundle is
wrong, if anything fails other than by a refusal, or if a full sweep finds fewer than 100 equal.
"""

import argparse
import collections
import itertools
import json
import logging
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sharktank_like.model import eager
from sharktank_like.model.transformer import Transformer
from sharktank_like.sources.huggingface import read_settings
from sharktank_like.sources.opening import open_source
from sharktank_like.sources.source import Code, Source
from tank_export.building.api import build_quickly
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.device.steps import Cache
from tank_runtime.device.weights import load_program
from tank_runtime.errors import SourceError
from tank_runtime.model.rectangular import parts_of

from .toys import VOCAB, toy_model

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TOLERANCE, LEAST_EQUAL = 1e-4, 100
#: For each step, how many tokens each sequence adds.
STEPS, PAGE = ((37, 5, 18), (1, 14, 3), (1, 1, 1), (1, 1, 1)), 16
OPTIONS = {"model_impl": "transformers", "target": "cpu", "page_size": PAGE, "entry_points": "step"}


def bundle_logits(bundle, tokens):
    """Calls `step` as any host would, and returns each sequence's logits."""
    manifest = read_manifest(bundle)
    program, tables = load_program(bundle, manifest, threads=1), np.arange(9, 0, -1).reshape(3, 3)
    cache, pages = Cache(program, manifest.model, 10), parts_of(manifest.model, tables.ravel())
    logits = [[] for _ in tokens]
    for counts in STEPS:
        spans = [range(len(own), len(own) + count) for own, count in zip(logits, counts, strict=True)]
        places = [(sequence, i, span.stop) for sequence, span in enumerate(spans) for i in span]
        rows = [(tokens[sequence, i], i, sequence * len(pages) // 3, -1, end) for sequence, i, end in places]
        arrays = (
            program.device.upload(np.array(a, np.int32), "i32") for a in (rows, pages, range(len(rows)))
        )
        single_rows = len(list(itertools.takewhile(lambda count: count == 1, counts)))
        (result,) = program.run("step", *arrays, *cache.views, single_rows)
        for (sequence, *_), row in zip(places, program.device.download(result, np.float32), strict=True):
            logits[sequence].append(row)
    return [np.stack(each) for each in logits]


def try_type(model_type, folder, compiled=True, **settings):
    """Returns "equal", "refused", "no toy", "wrong" or "crashed", and the error or the message."""
    tokens = np.random.default_rng(0).integers(3, VOCAB - 1, (3, 40))
    try:
        model = toy_model(model_type, **settings)
        model.save_pretrained(folder / "toy")
    except Exception as error:
        return refusal_by_config(model_type, folder, error)
    try:
        if compiled:
            got = bundle_logits(build_quickly(folder / "toy", folder / "bundle", **OPTIONS), tokens)
        else:
            ours = Transformer(open_source(Source(folder / "toy", code=Code("transformers"))))
            got = [eager.logits(ours, tokens[0].tolist()).numpy()]
    except SourceError as error:
        return "refused", str(error).replace(f"{folder}/", "")
    except Exception:
        return "crashed", traceback.format_exc()
    with torch.no_grad():
        expected = model(input_ids=torch.from_numpy(tokens), use_cache=False).logits.numpy()
    error = np.max(
        [np.abs(each - wanted[: len(each)]).max() for each, wanted in zip(got, expected, strict=False)]
    )
    return "equal" if error <= TOLERANCE else "wrong", float(error)


def refusal_by_config(model_type, folder, problem):
    """Without a toy, the type still counts as refused if its default config is."""
    (folder / "config").mkdir()
    (folder / "config/config.json").write_text(json.dumps({"model_type": model_type}))
    try:
        read_settings(Source(folder / "config", code=Code("transformers")))
    except SourceError as error:
        return "refused", f"{str(error).replace(f'{folder}/', '')} (no toy: {problem!r:.100})"
    return "no toy", f"{problem!r:.300}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="only these model types (default: all)")
    parser.add_argument("--eager", action="store_true", help="run tank's eager model, and compile nothing")
    parser.add_argument("--json", type=Path, help="keep the results in this file, and go on from those in it")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    results = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    for model_type in args.types or [each for each in TYPES if each not in results]:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            outcome, detail = results[model_type] = try_type(model_type, Path(folder), not args.eager)
        print(f"{model_type:28} {outcome:8} {time.perf_counter() - start:5.1f} s  {detail}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    counts = collections.Counter(outcome for outcome, _ in results.values())
    print(dict(counts))
    sys.exit(bool(counts["wrong"] or counts["crashed"] or (not args.types and counts["equal"] < LEAST_EQUAL)))


if __name__ == "__main__":
    main()
