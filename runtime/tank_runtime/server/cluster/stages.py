"""A model whose stages are on several machines. The replica has the engine and the last stage.

A stage that ends is started again in its place in the replica's placement group. Its cache is gone, so the
engine is told, and computes its sequences again.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...bundle import sizing
from ...bundle.manifest import Manifest
from ...device.batch import Batch
from ...device.pipeline import Pending, Pipeline
from ...device.stage import Assignment
from ...device.weights import Weights
from ...errors import StageLostError
from ...model.placing import assignments, devices_for, sections_in
from ...placement.advice import require_fit
from ...placement.options import DeviceOptions
from ...placement.planner import Planner
from ..errors import log
from .link import Arrays, Link
from .stage_actor import StageActor, as_message, memory_here

#: Sequences wait this long for a stage to come back. From then until it has, they end with a 503.
RESTART_SECONDS = 120
_RETRY_SECONDS = 5


class RemoteStage:
    """It has one cache at a time: the latest that was asked for."""

    gpus: set[str]
    streams_experts: bool

    def __init__(self, index: int, folder: Path, manifest: Manifest) -> None:
        self._index, self._source = index, (folder, manifest)
        self._group: Any = ray.util.get_current_placement_group()
        self._actor, self._thread = self._new_actor(), ThreadPoolExecutor(1, "tank-stage")
        #: The calls that bring a new actor to the state of the one before.
        self._setup: dict[str, Any] = {}
        self._changed, self._lost_at = threading.Condition(), 0.0

    @property
    def is_up(self) -> bool:
        return not self._link.lost.is_set()

    def memory(self, gpu_memory: int | None) -> Any:
        return self._actor.memory.remote(*self._source, gpu_memory)

    def load(self, own: Assignment, name: str) -> None:
        self._own, self._name = own, name
        #: The newest link, and the one whose peer has the cache that the engine knows.
        self._link = self._used = self._connect()
        threading.Thread(target=self._keep_running, name="tank-watch", daemon=True).start()

    def room(self) -> tuple[str, sizing.Room]:
        return self._name, ray.get(self._actor.room.remote())

    def new_cache(self, pages: int) -> None:
        self._set_up("new_cache", pages)

    def set_adapters(self, adapters: NDArray[np.float32]) -> None:
        self._set_up("set_adapters", adapters)

    def prepare(self, batch: Batch, cache: None, streams: tuple[int, ...]) -> Callable[[Arrays], Pending]:
        return lambda carried: self._thread.submit(self._call, *as_message(batch, streams, carried))

    def _call(self, integers: list[int], arrays: Arrays) -> Arrays:
        try:
            return self._used.call(integers, arrays)
        except ConnectionError:
            pass
        with self._changed:
            self._changed.wait_for(lambda: self._lost_at or self._link is not self._used, RESTART_SECONDS)
            left = self._lost_at + RESTART_SECONDS - time.monotonic()
            is_back = self._changed.wait_for(lambda: self._link is not self._used, left)
            self._used = self._link
        raise StageLostError(f"Stage {self._index} of the model was lost.", is_back)

    def _keep_running(self) -> None:
        while True:
            self._link.watch()
            log.warning("Stage %d of the model was lost, and is being started again.", self._index)
            with self._changed:
                self._lost_at = time.monotonic()
                self._changed.notify_all()
            link = self._restart()
            with self._changed:
                self._link, self._lost_at = link, 0.0
                self._changed.notify_all()

    def _restart(self) -> Link:
        while True:
            try:
                # One that is only frozen or cut off still holds its place.
                ray.kill(self._actor)
                self._actor = self._new_actor()
                return self._connect()
            except (RayError, ConnectionError) as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
                log.warning("Stage %d did not start: %s", self._index, cause)
                time.sleep(_RETRY_SECONDS)

    def _new_actor(self) -> Any:
        # The group's first bundle is the replica's own.
        bundle, place = self._group.bundle_specs[self._index + 1], self._index + 1
        needs = {"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU", 0)}
        strategy = PlacementGroupSchedulingStrategy(self._group, place)
        return ray.remote(StageActor).options(**needs, scheduling_strategy=strategy).remote()

    def _connect(self) -> Link:
        link = Link()
        loaded = ray.get(self._actor.load.remote(*self._source, self._own, link.key))
        self.gpus, self.streams_experts = loaded.gpus, loaded.streams_experts
        ray.get([getattr(self._actor, method).remote(value) for method, value in self._setup.items()])
        link.connect(loaded.address, loaded.key)
        return link

    def _set_up(self, method: str, value: Any) -> None:
        self._setup[method] = value
        ray.get(getattr(self._actor, method).remote(value))


class Stages:
    """Opens a replica's session. It takes the place of `placing.open_session`."""

    def __init__(self, count: int) -> None:
        self._count, self.remote = count, list[RemoteStage]()

    def __call__(
        self,
        folder: Path,
        manifest: Manifest,
        options: DeviceOptions,
        kv_pages: int | None,
        spare: int,
        threads: int | None,
        seed: int | None,
    ) -> Pipeline:
        assert manifest.model and seed is None
        device, sections = devices_for(folder, manifest, DeviceOptions())[0], sections_in(folder, manifest)
        self.remote = [RemoteStage(index, folder, manifest) for index in range(self._count - 1)]
        memories = ray.get([each.memory(options.gpu_memory) for each in self.remote])
        memories.append(memory_here(device, options.gpu_memory))
        # Stages on one machine's CPU share its memory, of which each has just given another figure.
        by_name = {memory.name: memory for memory in memories}
        memories = [by_name[memory.name] for memory in memories]
        options = replace(options, devices=tuple(memory.name for memory in memories))
        planner = Planner(manifest.model, sections, memories, options, kv_pages, spare)
        *first, last = assignments(require_fit(planner, manifest.parameters, folder), threads)
        with ThreadPoolExecutor(len(first)) as pool:
            loading = pool.map(RemoteStage.load, self.remote, first, options.devices)
            weights = Weights(folder, manifest, None, in_place=not device.is_gpu)
            pipeline = Pipeline(folder, manifest, device, last, weights, self.remote)
            list(loading)
        pipeline.join(options.devices[-1])
        return pipeline
