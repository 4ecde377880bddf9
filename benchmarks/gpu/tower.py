"""Times the tower of Qwen3.5-4B against transformers' under `torch.compile`, on the same seeded weights.

    python -m benchmarks.gpu.tower FOLDER [--build-only sm_90]

tank's time runs from a picture's bytes on the host to its features on the host. transformers starts from
normalized patches that are already on the GPU, and leaves its features there. Both are first held to
transformers in f32.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers.models.qwen3_5 import configuration_qwen3_5, modeling_qwen3_5

import tank_runtime
from benchmarks.common.gpu_bundles import chosen_bundles
from tank_runtime.bundle.manifest import Manifest
from tank_runtime.bundle.tower import Piece
from tank_runtime.device.seeded import seeded_weights
from tank_runtime.device.tower import patches_of

PRESET = str(Path(__file__).with_name("shapes") / "qwen3.5-4b-tower.toml")
#: Heights and widths in pixels: a square, and a screenshot.
PICTURES = [(1024, 1024), (1088, 1920)]
SEED, RUNS = 0, 15
_BLOCK = {"norm1": "attn_norm", "norm2": "ffn_norm", "attn.proj": "attn_output"}
_BLOCK |= {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
_MERGER = {"norm": "output_norm", "linear_fc1": "projector.up", "linear_fc2": "projector.down"}


def transformers_tower(manifest: Manifest) -> torch.nn.Module:
    """In f32, with the bundle's seeded weights."""
    tower, parameters = manifest.model.tower, manifest.tower_parameters
    ours = {
        name[2:]: torch.from_numpy(raw).view(torch.bfloat16).view(parameters[name].shape).cuda().float()
        for name, raw in seeded_weights(parameters, SEED).items()
    }
    frame = ours["patch_embd.weight"].view(tower.width, 1, 16, 16, 3).permute(0, 4, 1, 2, 3)
    state = {"patch_embed.proj.weight": torch.cat([frame, frame], 2) / 2}
    state |= {
        "patch_embed.proj.bias": ours["patch_embd.bias"],
        "pos_embed.weight": ours["position_embd.weight"],
    }
    for end in ("weight", "bias"):
        state |= {f"merger.{theirs}.{end}": ours[f"{name}.{end}"] for theirs, name in _MERGER.items()}
        for i in range(tower.layers):
            state |= {
                f"blocks.{i}.{theirs}.{end}": ours[f"blk.{i}.{name}.{end}"] for theirs, name in _BLOCK.items()
            }
            state[f"blocks.{i}.attn.qkv.{end}"] = torch.cat([ours[f"blk.{i}.attn_{x}.{end}"] for x in "qkv"])
    config = configuration_qwen3_5.Qwen3_5VisionConfig(
        depth=tower.layers,
        hidden_size=tower.width,
        intermediate_size=4096,
        out_hidden_size=manifest.model.width,
    )
    with torch.device("cuda"):
        model = modeling_qwen3_5.Qwen3_5VisionModel._from_config(config, attn_implementation="sdpa")
    model.load_state_dict(state)
    return model.eval()


def milliseconds(run: Callable[[], object]) -> list[float]:
    times = []
    for _ in range(3 + RUNS):
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return sorted(times[3:])


def in_words(times: list[float]) -> str:
    return f"{times[len(times) // 2]:.1f} ms ({times[0]:.1f} to {times[-1]:.1f})"


@torch.no_grad()
def measure(bundle: Path) -> None:
    model = tank_runtime.load(bundle, random_weights=SEED, check=False)
    tower, session, theirs = (
        model.manifest.model.tower,
        model._session.tower,
        transformers_tower(model.manifest),
    )
    cases = []
    for height, width in PICTURES:
        pixels = np.random.default_rng(SEED).integers(0, 256, (height, width, 3), np.uint8)
        patches = torch.from_numpy(patches_of(tower, pixels)[0]).cuda().view(-1, 1, 256, 3) / 127.5 - 1
        values = patches.permute(0, 3, 1, 2).expand(-1, -1, 2, -1).flatten(1)
        grid = torch.tensor([[1, height // 16, width // 16]], device="cuda")
        cases.append((pixels, values.bfloat16(), grid, theirs(values, grid).pooler_output))
    # RoPE's frequencies stay in f32, as they do in a model that is loaded in bf16.
    for parameter in theirs.parameters():
        parameter.data = parameter.data.bfloat16()
    compiled = torch.compile(theirs)
    for pixels, values, grid, exact in cases:
        runs = {
            "tank": lambda pixels=pixels: session.encode(pixels, Piece(range(tower.sublayers))),
            "eager": lambda given=(values, grid): theirs(*given).pooler_output,
            "torch.compile": lambda given=(values, grid): compiled(*given).pooler_output,
        }
        for name, run in runs.items():
            features = torch.from_numpy(run()).view(torch.bfloat16).cuda() if name == "tank" else run()
            error = float((features - exact).norm() / exact.norm())
            assert error < 0.05, f"{name} is off by {error:.3f}"
            said = f"{pixels.shape[1]} x {pixels.shape[0]}, {name}"
            print(f"{said}: {in_words(milliseconds(run))}, relative error {error:.4f}", flush=True)


def main() -> None:
    for bundle in chosen_bundles(__doc__, {"qwen3.5-4b-tower": (PRESET, {})}):
        measure(bundle)


if __name__ == "__main__":
    main()
