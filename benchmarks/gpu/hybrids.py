"""Checks and times Nemotron 3 Nano in fp8 and Qwen3-Next-80B in 4 bits on this GPU.

    python -m benchmarks.gpu.hybrids FOLDER [BUNDLE ...] [--build-only TARGET]

FOLDER holds the bundles. Those that are missing are built, which needs the compiler; the rest of this does
not. Weights are seeded. Qwen3-Next does not fit a GPU twice, so what is checked against the eager model is
a bundle of each model's first layers, which has every kernel of the whole.
"""

from __future__ import annotations

import json
import tempfile
import tomllib
from pathlib import Path

import tank_runtime
from benchmarks.common.gpu_bundles import chosen_bundles
from benchmarks.common.steps import prefill_time, step_time
from benchmarks.gpu.families import check
from benchmarks.quality import agreement
from sharktank_like.sources.locate import presets

#: Each preset's options, the layers that are checked, and its goal in tokens/s for one stream on an H100.
MODELS = {
    "nemotron-3-nano": ({"quant": "fp8"}, 6, 350),
    "qwen3-next-80b-a3b": ({"quant": "int4", "group_size": 128, "head_quant": "fp8"}, 4, 300),
}
BATCHES, PAGES, CUT = (1, 4, 16), 40, "-cut"


def first_layers(preset: str, count: int, folder: Path) -> str:
    """Writes the preset with only its first layers, and returns the file's path."""
    tables = tomllib.loads(presets()[preset].read_text())
    model = tables["model"] | {"layers": count}
    model |= {key: [i for i in model[key] if i < count] for key in model if key.endswith("_layers")}
    tables = {"model.rope": model.pop("rope"), "model": model, "weights": tables["weights"]}
    lines = (
        line
        for name, table in sorted(tables.items())
        for line in (f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items()))
    )
    (path := folder / f"{preset}{CUT}.toml").write_text("\n".join(lines))
    return str(path)


def time_model(model: tank_runtime.Model, name: str) -> None:
    for batch in BATCHES:
        figure, goal = step_time(model, batch), f"; goal {MODELS[name][2]}" if batch == 1 else ""
        print(
            f"{name}, batch {batch}: {figure}, {1e3 * batch / figure.median:,.0f} tokens/s{goal}", flush=True
        )
    print(f"{name}, prefill of 2,048: {prefill_time(model, 2048)}", flush=True)


def main(scratch: Path) -> None:
    builds = {}
    for name, (options, layers, _) in MODELS.items():
        builds[name + CUT] = first_layers(name, layers, scratch), options | {"page_size": 1024}
        builds[name] = name, options
    for bundle in chosen_bundles(__doc__, builds):
        model = tank_runtime.load(bundle, PAGES, prefix_cache=False, random_weights=agreement.SEED)
        if bundle.name in MODELS:
            time_model(model, bundle.name)
        else:
            check(model, bundle, builds[bundle.name][0])
        model.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
