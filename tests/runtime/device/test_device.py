"""Loading a bundle onto the CPU."""

import contextlib
import os
import shutil
import struct
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tank_runtime
from support.stand_in import stand_in_config
from tank_runtime.bundle.folder import read_manifest
from tank_runtime.device.batch import TOP_LOGPROB, Batch, Sampling, Scoring
from tank_runtime.device.parameter_index import index_of, read_index
from tank_runtime.device.session import Session
from tank_runtime.device.weights import load_program
from tank_runtime.engine import Request
from tank_runtime.errors import DeviceError, OptionError
from tank_runtime.machine import hardware
from tank_runtime.machine.cpu import Cpu

#: Where an IRPA header holds the offset of the tensors' bytes.
STORAGE_OFFSET_AT = 72


def test_a_cpu_without_the_bundles_features_is_refused(toy_bundle, monkeypatch):
    bundle = toy_bundle()
    if "avx2" not in read_manifest(bundle).compiled.cpu_features:
        pytest.skip("This CPU gets the portable bodies, which need no features.")
    fewer = hardware.cpu_features() - {"avx2"}
    monkeypatch.setattr(hardware, "cpu_features", lambda: fewer)
    with pytest.raises(DeviceError, match=r"avx2.*tank compile"):
        tank_runtime.load(bundle)


def test_tensors_beyond_4_gib_are_read(toy_bundle, tmp_path):
    bundle = shutil.copytree(toy_bundle(), tmp_path / "bundle")
    data = bytearray((bundle / "params.irpa").read_bytes())
    (start,) = struct.unpack_from("<Q", data, STORAGE_OFFSET_AT)
    struct.pack_into("<Q", data, STORAGE_OFFSET_AT, start + 2**32)
    with open(bundle / "params.irpa", "wb") as file:
        file.write(data[:start])
        file.seek(start + 2**32)  # A hole, which takes no disk.
        file.write(data[start:])
    moved, original = tank_runtime.load(bundle, check=False), tank_runtime.load(toy_bundle())
    np.testing.assert_array_equal(moved.logits([1, 2, 3]), original.logits([1, 2, 3]))


def test_pending_steps_keep_their_results_and_share_a_recording(toy_bundle):
    model, count = tank_runtime.load(toy_bundle()), 40
    session, cache, tokens = model._session, model.new_cache(4)._storage, list(range(3, 3 + count))
    rows = np.array([(token, i, 0, -1, count) for i, token in enumerate(tokens)], np.int32)
    batch = Batch(rows, np.array([1, 2, 3], np.int32), np.arange(count, dtype=np.int32), 0)
    greedy = Sampling(np.tile(np.float32([0, 1]), (count, 1)), np.zeros((count, 4), np.int32))
    choices = [[], [5], [0, 1, 2, 9, 10, 39], list(range(0, count, 2))]
    logits = model.logits(tokens)
    session.forward(batch, cache)
    for kept in choices:
        pending = session.sample(cache, greedy, None, Scoring(kept, None) if kept else None)
        model.logits([9] * count)
        result = pending(0)
        assert result.tokens.tolist() == logits.argmax(-1).tolist()
        np.testing.assert_array_equal(result.logits, logits[kept] if kept else None)
    assert len(session.steps._recordings[cache]) == 2


@pytest.mark.parametrize(
    ("pools", "entry_points", "decode_rows", "short_run_rows", "scalar"),
    [
        (["kv"], ["feed"], 70, 0, 72),
        (["kv"], ["feed"], 33, 0, 36),
        (["kv"], ["feed"], 33, 8, 44),
        (["kv"], ["feed"], 37, 33, 73),
        (["kv"], ["feed"], 33, 37, 74),
        (["kv"], ["feed"], 69, 0, 71),
        (["kv"], [], 33, 37, 36),
        (["kv", "state"], ["feed"], 33, 37, 32),
    ],
)
def test_which_of_70_rows_the_kernels_take_one_at_a_time(
    toy_bundle, pools, entry_points, decode_rows, short_run_rows, scalar
):
    """With padding there are 72. A recurrent state and the first release's kernels take no runs that way."""
    manifest = read_manifest(toy_bundle())
    session = Session(
        toy_bundle(), replace(manifest, model=stand_in_config(pools=pools), entry_points=entry_points)
    )
    session.steps._pads = True
    arrays = (np.zeros(shape, np.int32) for shape in ((70, 5), 9, 34))
    assert session.padded_sizes(Batch(*arrays, decode_rows, short_run_rows)) == (72, 64, 36, scalar)


def test_scores_from_the_device_equal_those_from_whole_logits(toy_bundle, monkeypatch):
    model = tank_runtime.load(toy_bundle(), prefix_cache=False)
    engine, fetches, fetch = model.engine, [], model._session.steps.fetch
    monkeypatch.setattr(model._session.steps, "fetch", lambda *a: fetches.append(a) or fetch(*a))

    def run(top):
        asked = [{}, {"logprobs": top}, {"logprobs": 0, "logit_bias": {7: 50}}, {"logprobs": 3}]
        generations = [
            engine.prepare(Request([3 + i, 9], 4, ignore_eos=True, **a)) for i, a in enumerate(asked)
        ]
        engine.add(*generations)
        engine.run_until(lambda: not engine.busy)
        ranked = [
            pair
            for g in generations
            for top in g.top_logprobs
            for pair in [*TOP_LOGPROB.iter_unpack(top)][:20]
        ]
        return [list(generation.logprobs) for generation in generations], ranked

    on_device = run(20)
    assert not fetches and len(on_device[1]) == 4 * 23
    on_host = run(21)
    assert fetches
    for have, want in zip(on_device, on_host, strict=True):
        np.testing.assert_allclose(have, want, atol=1e-5)


def test_weights_are_mapped_and_not_copied(toy_bundle):
    bundle = toy_bundle(quant="fp8")
    manifest = read_manifest(bundle)
    allocator = load_program(bundle, manifest).device.hal.allocator

    def allocated():
        return allocator.statistics["device_bytes_allocated"] + allocator.statistics["host_bytes_allocated"]

    before = allocated()
    load_program(bundle, manifest)
    assert allocated() - before < sum(parameter.nbytes for parameter in manifest.parameters.values()) / 10


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="Threads are read from /proc.")
def test_threads_sets_the_workers_and_they_sleep_when_idle(toy_bundle):
    def workers():
        found = set()
        for task in Path("/proc/self/task").iterdir():
            # A thread of an earlier test may end meanwhile.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if (task / "comm").read_text().startswith("iree-worker"):
                    found.add(task)
        return found

    bundle = toy_bundle()
    before = workers()
    model = tank_runtime.load(bundle, threads=5)
    np.testing.assert_array_equal(model.logits([1, 2, 3]), model.logits([1, 2, 3]))
    time.sleep(0.5)
    own = workers() - before
    assert [(task / "stat").read_text().rsplit(") ", 1)[1][0] for task in own] == ["S"] * 5
    with pytest.raises(OptionError, match="threads"):
        tank_runtime.load(bundle, threads=1000)


def test_the_number_of_workers_does_not_change_the_logits(toy_bundle):
    """Some have no tiles of their own, and on a small machine some start late."""
    alone, *others = (tank_runtime.load(toy_bundle(), threads=threads) for threads in (1, 2, 3, 7))
    for tokens in ([5], list(range(9)), list(range(50)) * 3):
        wanted = alone.logits(tokens)
        assert all(np.array_equal(model.logits(tokens), wanted) for model in others)


@pytest.mark.parametrize(("own", "waiting"), [("SCHED_OTHER", "SCHED_BATCH"), ("SCHED_BATCH", "SCHED_BATCH")])
def test_a_waiting_thread_takes_no_core_from_a_worker_and_gets_its_policy_back(own, waiting):
    def policies():
        os.sched_setscheduler(0, getattr(os, own), os.sched_param(0))
        with contextlib.suppress(KeyboardInterrupt), Cpu().waiting():
            meanwhile = os.sched_getscheduler(0)
            raise KeyboardInterrupt
        return meanwhile, os.sched_getscheduler(0)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(policies).result() == (getattr(os, waiting), getattr(os, own))


def test_iree_holds_nothing_that_python_would_have_to_free(toy_bundle):
    """A worker thread may be the last to let go of a parameter, and it lacks the GIL."""
    raw, guards = np.arange(64, dtype=np.uint8), []
    indexes = [index_of({"weight": raw}), read_index(toy_bundle() / "params.irpa", {}, guards)]
    owners = [weakref.ref(raw), weakref.ref(guards.pop().__self__)]
    held_by_iree = [index.create_provider(scope="model") for index in indexes]
    del raw
    assert all(owner() is not None for owner in owners)
    indexes.clear()
    assert held_by_iree and all(owner() is None for owner in owners)


def test_a_model_that_is_dropped_within_a_step_keeps_its_weights_until_the_end(toy_bundle):
    session = Session(toy_bundle(), read_manifest(toy_bundle()), random_weights=0)
    device, size = session.program.device, session.model.page_size
    rows = np.array([(1, i, 0, -1, size) for i in range(size)] * 200, np.int32)
    session.forward(Batch(rows, np.ones(1, np.int32), np.zeros(1, np.int32)), session.new_cache(2))
    del session
    assert device.submitted and device.has_run(device.submitted)
