"""A stage before the last, in a process that Ray has placed."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...bundle import sizing
from ...bundle.file_names import HEAD_MLIR, HEAD_PARAMETERS, MLIR
from ...bundle.folder import check_files, unchanged
from ...bundle.manifest import Manifest
from ...device.batch import Batch, PictureRows
from ...device.stage import Assignment, Stage
from ...device.steps import Cache
from ...device.weights import Weights
from ...errors import BundleError
from ...machine.driver import Driver
from ...model.placing import devices_for
from ...placement.devices import memory_of
from ...placement.options import DeviceOptions
from ...placement.plan import Memory
from .link import Arrays, Listener


class Loaded(NamedTuple):
    address: str
    key: bytes
    gpus: set[str]
    streams_experts: bool


def memory_here(device: Driver, gpu_memory: int | None) -> Memory:
    """Ray shows each process only its own GPU, so the name is made from Ray's id for it."""
    import ray

    host, memory = ray.util.get_node_ip_address(), memory_of(device, gpu_memory)
    name = f"GPU {','.join(map(str, ray.get_gpu_ids()))}" if device.is_gpu else "the CPU"
    return memory._replace(name=f"{name} of {host}", host=host)


def as_message(batch: Batch, streams: tuple[int, ...], carried: Arrays) -> tuple[list[int], Arrays]:
    arrays = {"rows": batch.rows, "pages": batch.pages, **carried}
    if batch.pictures:
        arrays |= {"features": batch.pictures.features, "places": batch.pictures.places}
    return [batch.decode_rows, batch.short_run_rows, *streams], arrays


class StageActor:
    """Ray carries the calls that set it up. Steps come over its own port, which is many times faster."""

    _stage: Stage
    _cache: Cache

    def memory(self, folder: Path, manifest: Manifest, gpu_memory: int | None) -> Memory:
        return memory_here(devices_for(folder, manifest, DeviceOptions())[0], gpu_memory)

    def load(self, folder: Path, wanted: Manifest, own: Assignment, peer_key: bytes) -> Loaded:
        import ray

        with unchanged(folder) as manifest:
            if manifest != wanted:
                raise BundleError(f"{folder} is another bundle on {ray.util.get_node_ip_address()}.")
            check_files(folder, manifest, manifest.files.keys() - {MLIR, HEAD_MLIR, HEAD_PARAMETERS})
            device = devices_for(folder, manifest, DeviceOptions())[0]
            weights = Weights(folder, manifest, None, in_place=not device.is_gpu)
            self._stage = Stage(folder, manifest, device, own, weights)
        listener = Listener(ray.util.get_node_ip_address(), peer_key)
        threading.Thread(target=listener.serve, args=(self._step,), name="tank-stage", daemon=True).start()
        return Loaded(listener.address, listener.key, self._stage.gpus, self._stage.streams_experts)

    def room(self) -> sizing.Room:
        return self._stage.rooms()[0]

    def new_cache(self, pages: int) -> None:
        self._cache = self._stage.new_cache(pages)

    def set_adapters(self, adapters: NDArray[np.float32]) -> None:
        self._stage.set_adapters(adapters)

    def _step(self, integers: list[int], arrays: dict[str, Any]) -> Arrays:
        decode_rows, short_run_rows, *streams = integers
        batch = Batch(
            arrays.pop("rows"), arrays.pop("pages"), np.zeros(1, np.int32), decode_rows, short_run_rows
        )
        if "places" in arrays:
            batch.pictures = PictureRows(arrays.pop("features"), arrays.pop("places"))
        return self._stage.prepare(batch, self._cache, tuple(streams))(arrays)(0)
