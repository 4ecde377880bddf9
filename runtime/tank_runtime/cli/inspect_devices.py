"""`tank inspect --devices`: what would go where, and the context that is left."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import Any

from ..bundle.folder import read_manifest
from ..errors import OptionError
from ..placement.advice import refusal
from ..placement.outline import Outline, with_target
from . import common


def describe_placement(args: argparse.Namespace) -> dict[str, Any]:
    options, outline = common.device_options(args), _outline(args)
    planner = outline.planner(options, imagined=True)
    placement = planner.plan()
    problem, pages = refusal(planner, placement, outline.parameters), placement.pages
    stages = [
        {
            "device": each.device.name,
            "layers": f"{each.layers[0]}-{each.layers[-1]}",
            "host_experts": each.host_experts,
            "free_bytes": each.device.free,
            "weight_bytes": each.weight_bytes,
            "host_bytes": each.host_bytes,
            "cache_bytes": 0 if problem else pages * each.page_bytes,
        }
        for each in placement.stages
    ]
    sizes = {"context_tokens": placement.context, "kv_cache_tokens": (pages - 1) * outline.model.page_size}
    return {
        "architecture": outline.model.architecture,
        "weight_bytes": sum(each.nbytes for each in outline.parameters.values()) + outline.tower_bytes,
        "fits": not problem,
        **({"problem": f"The model {problem}"} if problem else sizes),
        "stages": stages,
        "tensors": common.tensor_rows(outline.parameters),
    }


def _outline(args: argparse.Namespace) -> Outline:
    if common.is_bundle(folder := Path(args.path)):
        from ..model import language_model
        from ..model.placing import sections_in

        common.refuse_build_options(args, args.path)
        manifest = read_manifest(folder)
        sections = functools.partial(sections_in, folder, manifest)
        return Outline(
            language_model(folder, manifest),
            manifest.parameters,
            manifest.targets,
            sections,
            manifest.tower_bytes,
        )
    builder = common.require_builder(f"{args.path} is not a bundle, and reading other files")
    build_options = with_target(builder.build_options(args), common.device_options(args))
    outline: Outline | None = builder.outline(args.path, build_options)
    if outline is None:
        raise OptionError(f"{args.path} is not a language model, so it runs whole on one device.")
    return outline
