"""`tank inspect`: what a bundle or a source holds."""

from __future__ import annotations

import argparse
import dataclasses
import re
from collections import Counter
from pathlib import Path
from typing import Any

from ..bundle.file_names import PARAMETERS
from ..errors import OptionError
from . import common

#: A longer table of tensors has one row for each kind.
_MOST_ROWS = 64


def add_command(subparsers: Any) -> None:
    parser = common.new_command(subparsers, "inspect", "describe a bundle or any source", run)
    parser.add_argument("path", metavar="FILE|BUNDLE", help="a bundle, or any SOURCE")
    parser.add_argument("--all-tensors", action="store_true", help="list every tensor of a large model")
    common.add_device_options(parser)
    common.add_build_options(parser)


def run(args: argparse.Namespace) -> None:
    plans = any((args.devices, args.layer_split, args.host_experts, args.gpu_memory))
    given = [name for name in common.BUILD_OPTIONS if getattr(args, name, None)]
    if given and not plans:
        raise OptionError(f"Here {common.flag(given[0])} applies only to a plan. Add --devices.")
    if plans:
        from .inspect_devices import describe_placement

        description = describe_placement(args)
    elif common.is_bundle(Path(args.path)):
        description = _describe_bundle(Path(args.path))
    else:
        builder = common.require_builder(f"{args.path} is not a bundle, and reading other files")
        description = builder.describe_file(args.path)
    if args.json:
        common.print_json(description)
    else:
        _print(description, args.all_tensors)


def _describe_bundle(folder: Path) -> dict[str, Any]:
    from ..bundle.folder import check_files, read_manifest
    from ..bundle.sizing import sequence_bytes, step_tokens

    manifest = read_manifest(folder)
    present = [name for name in manifest.files if (folder / name).exists()]
    check_files(folder, manifest, present)
    by_dtype: Counter[str] = Counter()
    for parameter in (parameters := manifest.all_parameters).values():
        by_dtype[parameter.dtype] += parameter.nbytes
    description: dict[str, Any] = {
        "tensors": common.tensor_rows(parameters),
        "quantization_errors": manifest.quantization_errors,
        "files": [{"name": name, "bytes": file.size} for name, file in manifest.files.items()],
        "missing_files": sorted(manifest.files.keys() - present),
        "format_version": manifest.format_version,
        "target": ",".join(manifest.targets),
        "compiled": manifest.compiled is not None,
        "tuned_kernels": manifest.compiled is not None and manifest.compiled.tuned,
        "has_weights": PARAMETERS in manifest.files,
        "entry_points": manifest.entry_points,
        "options": manifest.options,
        "tools": manifest.tools,
        "weight_bytes": by_dtype.total(),
        "weight_bytes_by_dtype": dict(by_dtype),
    }
    if module := manifest.module:
        for key, arguments in (("inputs", module.inputs), ("outputs", module.outputs)):
            description[key] = [{"name": a.name, "dtype": a.dtype, "shape": a.shape} for a in arguments]
        description["dynamic_sizes"] = [{"name": n} | dataclasses.asdict(s) for n, s in module.sizes.items()]
        description["conditions"] = module.conditions
    if model := manifest.model:
        names: tuple[str, ...] = ("architecture", "vocab_size", "max_seq_len", "eos_token_ids")
        names += ("parameters", "active_parameters") if model.parameters else ()
        description |= {name: getattr(model, name) for name in names}
        description |= {"tower": model.tower.kind, "tower_bytes": manifest.tower_bytes} if model.tower else {}
        description["sampling"] = manifest.sampling.as_options()
        pools = [
            dataclasses.asdict(pool)
            | {"page_bytes": pool.page_bytes, "bytes_a_token": pool.page_bytes // pool.page_size}
            | {"bytes_a_full_sequence": sequence_bytes(pool, model.max_seq_len, step_tokens(manifest))}
            for pool in model.pools
        ]
        sequence = model.page_bytes + sum(pool["bytes_a_full_sequence"] for pool in pools)
        first = {name: pools[0][name] for name in ("dtype", "page_size", "layers", "kv_heads", "head_dim")}
        description["cache"] = first | {"layers": len(model.cached_layers), "page_bytes": model.page_bytes}
        description["pools"] = pools
        description["memory_bytes_for_one_full_sequence"] = by_dtype.total() + sequence
    return description


def _print(description: dict[str, Any], all_tensors: bool) -> None:
    """The summary, and then lists of records as tables, the shortest first."""
    summary, tables = [], []
    for name, value in description.items():
        if isinstance(value, dict) and value and all(isinstance(item, dict) for item in value.values()):
            value = [{"name": key} | item for key, item in value.items()]
        if isinstance(value, list) and value and isinstance(value[0], dict):
            if len(value) > _MOST_ROWS and not all_tensors and "name" in value[0]:
                value = _by_kind(value)
            columns = list(dict.fromkeys(column for record in value for column in record))
            rows = [[_show(column, record.get(column, "")) for column in columns] for record in value]
            tables.append([[name, *columns[1:]], *rows])
        elif value != {}:
            summary.append((name, _show(name, value)))
    common.print_table(summary)
    for table in sorted(tables, key=len):
        print()
        common.print_table(table)


def _by_kind(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Joins the records that differ only in their layer. It sums their bytes, and keeps the worst error."""
    kinds: dict[str, dict[str, Any]] = {}
    for record in records:
        name = re.sub(r"\.[0-9]+\.", ".N.", record["name"])
        same = {key: record[key] for key in ("dtype", "shape", "format") if key in record}
        kind = kinds.setdefault(repr((name, same)), {"name": name, "count": 0} | same)
        kind["count"] += 1
        for key, value in record.items():
            if key == "bytes":
                kind[key] = kind.get(key, 0) + value
            elif isinstance(value, float):
                kind[key] = max(kind.get(key, value), value)
    return list(kinds.values())


def _show(name: str, value: Any) -> str:
    from ..bundle.sizing import format_bytes

    if isinstance(value, dict):
        return ", ".join(f"{key} {_show(f'{name} {key}', item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(_show(name, item) for item in value)}]"
    if isinstance(value, int) and "bytes" in name:
        return format_bytes(value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)
