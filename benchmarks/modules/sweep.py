"""Builds torch's own samples of each op (OpInfo) and layer (module_db), and compares them with eager torch.

The build's own check is off, so that this measures the lowerings, which is all that a target has when it
cannot run where it is built. It exits with 1 unless each op is right or refused by name.
"""

import argparse
import collections
import copy
import gc
import itertools
import json
import multiprocessing
import os
import random
import re
import resource
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import tank_export
import tank_runtime
from tank_runtime.errors import RequestError, TankError

ENTRIES = {op.full_name: op for op in op_db} | {info.name: info for info in module_db}
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
SMALL_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
#: The worst comes first.
FAULTS = ("crashed", "wrong", "unnamed")
#: Ops that are defined only if this argument is in order.
SORTED = {"bucketize": 1, "searchsorted": 0}
#: A refusal names an op, or else an argument or a result that no bundle can have.
NAMED = re.compile(r"\b(aten|nn)\.\w+|IREE has no|which tank does not compile|must return tensors")


class Sample(torch.nn.Module):
    """A call of an op or a layer, as a function of its tensors."""

    def __init__(self, function, args, kwargs, dtype, dynamic):
        super().__init__()
        self.function, self.kind, self.dynamic = function, dtype, dynamic
        leaves, self.tree = tree_flatten((args, kwargs))
        self.tensors = [leaf.detach().clone() for leaf in leaves if torch.is_tensor(leaf)]
        self.leaves = [torch.Tensor if torch.is_tensor(leaf) else leaf for leaf in leaves]

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if leaf is torch.Tensor else leaf for leaf in self.leaves]
        args, kwargs = tree_unflatten(leaves, self.tree)
        return [leaf for leaf in tree_leaves(self.function(*args, **kwargs)) if leaf is not None]

    @torch.no_grad()
    def eager(self, tensors, wide=False):
        """None if torch refuses these inputs."""
        try:
            module = copy.deepcopy(self).double() if wide and list(self.children()) else self
            tensors = [x.double() if wide and x.is_floating_point() else x.clone() for x in tensors]
            with torch.overrides.BaseTorchFunctionMode():  # No fused paths, as in an export.
                return module(*(x.contiguous() if x.layout == torch.strided else x for x in tensors))
        except Exception:
            return None

    def __str__(self):
        shapes = ", ".join(f"{str(x.dtype)[6:]}{list(x.shape)}" for x in self.tensors)
        rest = [leaf for leaf in self.leaves if leaf is not torch.Tensor]
        return f"{'dynamic ' * self.dynamic}{shapes} {rest}"[:200]


class Together(torch.nn.Module):
    """Several samples share a build, as most of its time does not depend on the module."""

    def __init__(self, samples):
        super().__init__()
        self.samples = torch.nn.ModuleList(samples)

    def forward(self, *inputs):
        return [sample(*tensors) for sample, tensors in zip(self.samples, inputs, strict=True)]


def top_values(x, k, dim=-1, *rest):
    """The order of ties is open, so indices are judged by what they point at."""
    values, indices = x.topk(k, dim, *rest)
    return values, x.gather(dim, indices)


def candidates(entry, dtype, dynamic):
    if hasattr(entry, "module_cls"):
        for each in entry.module_inputs_func(entry, "cpu", dtype, False, False):
            made, call = each.constructor_input, each.forward_input
            layer = entry.module_cls(*made.args, **made.kwargs).to(dtype).eval()
            yield Sample(layer, call.args, call.kwargs, dtype, dynamic)
    else:
        for each in entry.sample_inputs("cpu", dtype):
            function = top_values if entry.name == "topk" else entry.op
            yield Sample(function, (each.input, *each.args), each.kwargs, dtype, dynamic)


def choose(entry, rng):
    """f32 with dynamic sizes, another float, i64 and a smaller integer, of those that the op takes."""
    supported, chosen = entry.supported_dtypes("cpu"), []
    for place, group in enumerate([(torch.float32,), FLOATS, (torch.int64,), SMALL_INTEGERS]):
        if dtypes := [dtype for dtype in group if dtype in supported]:
            found = list(itertools.islice(candidates(entry, rng.choice(dtypes), place == 0), 60))
            # Many samples are empty or scalars. They come up, but less often.
            found.sort(key=lambda s: rng.random() * (8 if s.tensors and s.tensors[0].numel() > 1 else 1))
            chosen += itertools.islice((s for s in reversed(found) if s.eager(s.tensors) is not None), 1)
    return chosen


def large(x):
    """Integers anywhere in their type's range, and floats up to 1e4 times the sample's."""
    if x.is_floating_point():
        return (x * 10 ** (4 * torch.rand(x.shape))).clamp(-6e4, 6e4).to(x.dtype)
    if x.dtype == torch.bool:
        return torch.rand(x.shape) < 0.5
    info = torch.iinfo(x.dtype)
    return torch.randint(info.min, info.max, x.shape, dtype=x.dtype) >> torch.randint(2, x.shape).to(
        x.dtype
    ) * (info.bits // 2)


def shuffled(x):
    return x.flatten()[torch.randperm(x.numel())].view(x.shape)


def variants(sample, shapes, name):
    """Inputs by name. `shapes` are those of the bundle's arguments. What torch refuses is left out."""

    def changed(change):
        for count in (len(sample.tensors), 1):
            tensors = [change(x) if x.dtype == sample.kind else x for x in sample.tensors[:count]]
            if sample.eager(tensors := tensors + sample.tensors[count:]) is not None:
                return tensors
        return sample.tensors

    def resized(x, shape, size):
        for axis in (axis for axis, declared in enumerate(shape) if isinstance(declared, str)):
            x = x.index_select(axis, torch.arange(size(x.shape[axis])) % x.shape[axis])
        return x * (1 - torch.rand(x.shape) / 4).to(x.dtype) if x.is_floating_point() else x

    found = {"its own": sample.tensors, "shuffled": changed(shuffled), "large": changed(large)}
    for label, size in {"longer": lambda n: n + 3, "doubled": lambda n: 2 * n}.items():
        tensors = [resized(x, shape, size) for x, shape in zip(sample.tensors, shapes, strict=True)]
        found[label] = tensors if sample.dynamic and sample.eager(tensors) is not None else sample.tensors
    if name in SORTED:
        place = SORTED[name]
        return {key: [*x[:place], x[place].sort().values, *x[place + 1 :]] for key, x in found.items()}
    return found


def difference(got, wanted, exact):
    """Integers must be equal. A float may also be as far from the f64 result as a few of eager's errors."""
    if got.shape != wanted.shape or (got.dtype != as_array(wanted).dtype):
        return f"{got.dtype}{list(got.shape)} for {wanted.dtype}{list(wanted.shape)}"
    got = torch.from_numpy(got)
    right = got == wanted
    if wanted.is_floating_point() and wanted.numel():
        right |= exact is not None and exact.shape == got.shape and got == exact.to(wanted.dtype)
        tolerance, tiny = TOLERANCES[wanted.dtype], torch.finfo(wanted.dtype).tiny
        got, wanted = got.double(), wanted.double()
        sizes = wanted.abs()[wanted.isfinite() & (wanted != 0)]
        # Inputs are near 1 or larger, and so an error of a hundredth of the tolerance is one of rounding.
        floor = tolerance * max(sizes.median().item() if len(sizes) else 0, 0.01) + tiny
        right |= torch.isclose(got, wanted, tolerance, floor, equal_nan=True)
        if exact is not None and exact.shape == wanted.shape:
            own = (wanted - exact).abs().nan_to_num(0, 0).max().item()
            right |= torch.isclose(got, exact.double(), tolerance, floor + 4 * own, equal_nan=True)
    if not right.all():
        return f"{got[~right][0].item()} for {wanted[~right][0].item()}, {(~right).sum()} of {right.numel()}"


def as_array(x):
    return (x.float() if x.dtype == torch.bfloat16 else x).resolve_neg().numpy()


def compare(samples, bundle, op):
    """For each sample, how it first differs, or None."""
    compiled, faults = tank_runtime.load_module(bundle, threads=1), [None] * len(samples)
    defined = "empty" not in op  # Otherwise only shapes and types can be compared.
    shapes = iter(argument.shape for argument in compiled.manifest.module.inputs)
    inputs = [variants(sample, [next(shapes) for _ in sample.tensors], op) for sample in samples]
    for name in inputs[0]:
        try:
            results = iter(compiled(*(as_array(x) for each in inputs for x in each[name])))
        except RequestError:
            if name == "its own":
                raise
            continue
        for i, (sample, each) in enumerate(zip(samples, inputs, strict=True)):
            wanted = sample.eager(each[name])
            for y, exact in zip(wanted, sample.eager(each[name], True) or [None] * len(wanted), strict=True):
                got = next(results)
                if fault := difference(
                    got if defined else np.zeros_like(got), y if defined else y.zero_(), exact
                ):
                    faults[i] = faults[i] or f"on {name} inputs, {fault}"
    return faults


def sweep(name, seed, verify):
    """Each sample's outcome. A sample that is refused is dropped, and the others are built again."""
    torch.manual_seed(seed)
    waiting, outcomes, reasons = [choose(ENTRIES[name], random.Random(f"{name} {seed}"))], [], []
    while waiting and (samples := waiting.pop()):
        shapes = tuple(
            tuple({axis: torch.export.Dim.AUTO for axis in range(x.ndim) if s.dynamic} for x in s.tensors)
            for s in samples
        )
        with tempfile.TemporaryDirectory() as folder:
            tempfile.tempdir = folder  # For the reproducers that a failed compilation leaves.
            try:
                inputs = tuple(tuple(sample.tensors) for sample in samples)
                shapes = (shapes,) if any(inputs) else None
                bundle = Path(folder, "bundle")
                tank_export.build_module(
                    Together(samples), inputs, bundle, shapes, target="cpu", verify=verify
                )
            except TankError as error:
                place = re.search(r"Together\.samples\.(\d)", message := str(error))
                if not place and len(samples) > 1:
                    waiting += [[sample] for sample in samples]
                    continue
                refused = samples.pop(int(place[1]) if place else 0)
                outcomes.append(("refused" if NAMED.search(message) else "unnamed", str(refused), message))
                # Two samples with one reason are enough: that is about the op, and not about a type.
                reasons.append(re.sub(r"\d", "", message.splitlines()[0]))
                if samples and reasons.count(reasons[-1]) < 2:
                    waiting.append(samples)
                continue
            finally:
                tempfile.tempdir = None
            faults = compare(samples, bundle, name)
            outcomes += [("wrong" if f else "right", str(s), f) for s, f in zip(samples, faults, strict=True)]
    return outcomes


def guarded(*arguments):
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
    try:
        return sweep(*arguments)
    except Exception:
        return [("crashed", "", traceback.format_exc(-3))]


def verdict(outcomes):
    kinds = {kind for kind, _, _ in outcomes}
    if fault := next((kind for kind in FAULTS if kind in kinds), None):
        return fault
    return "partly refused" if len(kinds) == 2 else kinds.pop() if kinds else "no sample"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="such as `cumsum` or `nn.GRU` (default: all)"
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples, and the order of the ops")
    parser.add_argument("--count", type=int, help="stop after this many ops")
    parser.add_argument("--verify", action="store_true", help="leave the build's own check on")
    parser.add_argument("--log", type=Path, default=os.devnull, help="keeps results, and resumes from them")
    options = parser.parse_args()
    if unknown := set(options.names) - ENTRIES.keys():
        parser.error(f"torch has no samples for {', '.join(unknown)}")
    names = (options.names or random.Random(options.seed).sample(sorted(ENTRIES), len(ENTRIES)))[
        : options.count
    ]
    options.log.open("a").close()
    done = {each["name"]: each["outcomes"] for each in map(json.loads, options.log.read_text().splitlines())}
    worker = None
    gc.freeze()  # Each collection would walk all of torch's samples.
    for name in (name for name in names if name not in done):
        # Wrong code can end its process.
        worker, start = worker or ProcessPoolExecutor(1, multiprocessing.get_context("fork")), time.time()
        try:
            done[name] = worker.submit(guarded, name, options.seed, options.verify).result()
        except BrokenProcessPool:
            done[name], worker = [("crashed", "", "the process ended")], None
        with options.log.open("a") as log:
            print(json.dumps({"name": name, "outcomes": done[name]}), file=log)
        print(f"{name}: {verdict(done[name])}, {time.time() - start:.1f} s", file=sys.stderr)
    if worker:
        worker.shutdown()
    faults = {name: [each for each in done[name] if each[0] in FAULTS] for name in names}
    result = {
        "ops": collections.Counter(verdict(done[name]) for name in names),
        "samples": collections.Counter(kind for name in names for kind, _, _ in done[name]),
        "faults": {name: found for name, found in faults.items() if found},
    }
    print(json.dumps(result, indent=1))
    return int(bool(result["faults"]))


if __name__ == "__main__":
    sys.exit(main())
