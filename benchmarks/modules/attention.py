"""Times the fp16 attention block of examples/attention_block.py against torch.compile, on this machine.

    python -m benchmarks.modules.attention [--bundle FOLDER]

Exits with 1 if a result is wrong, or if on a GPU tank takes more than 1.2 times torch.compile's time.
"""

import argparse
import copy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import tank_runtime

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
from attention_block import example

TARGET_RATIO = 1.2
#: Of each output's norm. f16 rounds to 2**-11 at each of about ten steps.
TOLERANCE = 3e-3


def median_times(calls, rounds, repeats):
    """Microseconds a call. The contestants take turns."""
    times = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append((time.perf_counter() - start) / repeats * 1e6)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def check(name, results, wanted):
    pairs = zip(results, wanted, strict=True)
    errors = torch.stack([(torch.from_numpy(a).float() - b).norm() / b.norm() for a, b in pairs])
    print(f"{name}: largest relative error against f32 eager {errors.max():.1e}")
    if not errors.max() < TOLERANCE:
        sys.exit(f"{name} is wrong.")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bundle", type=Path, help="where the bundle is kept; it is built if it is missing")
    parser.add_argument("--side", type=int, default=68, help="the square root of the number of tokens")
    parser.add_argument("--repeats", type=int, default=100)
    options = parser.parse_args()
    module, args = example(options.side)
    with tempfile.TemporaryDirectory() as folder:
        bundle = options.bundle or Path(folder, "bundle")
        if not bundle.exists():
            import tank_export

            tank_export.build_module(module, args, bundle)
        ours = tank_runtime.load_module(bundle)
    on_gpu = ours.manifest.compiled.runs_on.is_gpu
    device, wait = ("cuda", torch.cuda.synchronize) if on_gpu else ("cpu", lambda: None)
    print(torch.cuda.get_device_name() if on_gpu else "CPU", "with torch", torch.__version__)

    arrays, tensors = [x.numpy() for x in args], [x.to(device) for x in args]
    wanted = [y.cpu() for y in copy.deepcopy(module).to(device).float()(*(x.float() for x in tensors))]
    theirs, placed = torch.compile(module.to(device)), ours.to_device(*arrays)

    def theirs_on_numpy():
        return [y.cpu().numpy() for y in theirs(*(torch.from_numpy(x).to(device) for x in arrays))]

    check("tank", [y.numpy() for y in ours(*placed)], wanted)
    check("torch.compile", theirs_on_numpy(), wanted)
    calls = {"tank": lambda: ours(*placed), "torch.compile": lambda: (theirs(*tensors), wait())}
    calls["torch.compile without waiting for each call"] = lambda: theirs(*tensors)
    calls["(drain)"] = wait
    on_device = median_times(calls, 7, options.repeats)
    on_device["torch.compile without waiting for each call"] += on_device.pop("(drain)")
    calls = {"tank": lambda: ours(*arrays), "torch.compile": theirs_on_numpy}
    on_host = median_times(calls, 5, max(1, options.repeats // 10))
    for title, times in (("on the device", on_device), ("NumPy to NumPy", on_host)):
        listed = ", ".join(f"{name} {taken:,.0f} us" for name, taken in times.items())
        print(f"{title}: {listed}; ratio {times['tank'] / times['torch.compile']:.2f}")
    return int(on_gpu and on_device["tank"] > TARGET_RATIO * on_device["torch.compile"])


if __name__ == "__main__":
    sys.exit(main())
