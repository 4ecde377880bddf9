"""Copies of a model on Ray Serve, as one backend.

HTTP stays in this process, and not in Ray's proxy, so that a request outlives the replica it was sent to.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import secrets
from collections.abc import AsyncGenerator, Iterable
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from ...bundle import sizing
from ...bundle.file_names import MANIFEST, MLIR
from ...bundle.folder import check_files, file_sum, read_manifest
from ...bundle.manifest import FileSum
from ...embedding import is_encoder
from ...errors import BundleError, DeviceError
from ...lora import pack_adapters
from ...lora.files import adapter_files
from ...machine import hardware
from ...model import language_model
from ...model.placing import sections_in
from ...placement import splitting
from ..backend import Piece, Sizes
from ..errors import ApiError, queue_full
from ..routes import ROUTES
from ..service import Service
from ..settings import Settings
from . import connection

#: The router may choose a dead replica again until it hears of the death.
_ATTEMPTS, _RETRY_SECONDS = 4, 0.2
_STATUS_SECONDS = 10


def identity(settings: Settings) -> list[FileSum]:
    """Tells one model and its adapters from another. The manifest has the checksums of the other files."""
    adapters = [path for adapter in settings.adapters.values() for path in adapter_files(adapter)]
    return list(map(file_sum, [settings.bundle / MANIFEST, *adapters]))


class Replica:
    def __init__(self, settings: Settings, wanted: list[FileSum]) -> None:
        connection.keep_replica_on_loopback()
        before = identity(settings)
        self._stages = None
        if settings.stages > 1:
            from .stages import Stages

            self._stages = Stages(settings.stages)
        self._service = Service.load(settings, self._stages)
        # One that replaces a lost replica must not answer with other weights than the rest.
        if not before == identity(settings) == wanted:
            raise BundleError(
                f"{settings.bundle} or an adapter changed after the server started. Restart it."
            )

    async def reply(
        self, route: str, body: bytes, credential: bytes
    ) -> AsyncGenerator[Piece | ApiError, None]:
        """A refusal travels as a value. Raised, Ray would log it as a fault of the replica."""
        try:
            if route == "health" and self._stages and not all(each.is_up for each in self._stages.remote):
                raise ApiError(503, "A stage of the model was lost, and is being started again.")
            async with contextlib.aclosing(self._service.reply(route, body, credential)) as pieces:
                async for piece in pieces:
                    yield piece
        except ApiError as error:
            yield error

    async def metrics(self) -> tuple[str, str]:
        import ray

        text = b"".join([piece.data async for piece in self._service.reply("metrics")]).decode()
        return f"{ray.util.get_node_ip_address()}/{os.getpid()}", text

    async def sizes(self) -> Sizes:
        return self._service.sizes()

    async def check_health(self) -> None:
        """Serve calls this, and replaces a replica that raises."""
        if not self._service.healthy:
            raise DeviceError("The latest step of the model failed.")


class Replicas:
    def __init__(self, settings: Settings, count: int, address: str | None) -> None:
        manifest = read_manifest(settings.bundle)
        # Found in a replica, these faults would come late and inside Ray's tracebacks.
        check_files(settings.bundle, manifest, manifest.files.keys() - {MLIR})
        if settings.adapters or not is_encoder(settings.bundle):
            config = language_model(settings.bundle, manifest)
        if settings.adapters:
            pack_adapters(settings.adapters.values(), config)
        if settings.stages > 1:
            language_model(settings.bundle, manifest)
            sections = sections_in(settings.bundle, manifest)
            splitting.require_cuts(sections, settings.stages)
            if settings.placement.layer_split:
                splitting.as_given(sections, settings.placement.layer_split)
        processes = count * settings.stages
        if address is None and settings.threads is None:
            settings = dataclasses.replace(
                settings, threads=min(64, max(1, hardware.cpu_count() // processes))
            )
        gpus = int(sizing.on_gpu(manifest))
        cpus = 1 if gpus else settings.threads or 1
        connection.connect(address, processes * cpus)

        import ray
        from ray import serve

        self._name, self._own_cluster = f"tank-{secrets.token_hex(4)}", address is None
        if self._own_cluster and (present := int(ray.cluster_resources().get("GPU", 0))) < processes * gpus:
            ray.shutdown()
            raise DeviceError(
                f"The replicas and their stages need {processes} GPUs, and this machine has {present}."
            )
        capacity, logging = settings.max_batch + settings.max_queue, {"log_level": "WARNING"}
        # A replica's stages are reserved together, or two might each hold half of what they need.
        bundles = [{"CPU": cpus} | ({"GPU": 1} if gpus else {})] * settings.stages
        group: dict[str, Any] = {"placement_group_bundles": bundles} if settings.stages > 1 else {}
        deployment = serve.deployment(
            **group,
            num_replicas=count,
            ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
            # A full replica answers 429 itself. Requests wait in the router only while no replica is up.
            max_ongoing_requests=2 * capacity + 16,
            max_queued_requests=count * capacity + 16,
            max_constructor_retry_count=1,
            logging_config=logging | {"enable_access_log": False},
        )(Replica)
        try:
            serve.start(proxy_location="Disabled", logging_config=logging)
            self._handle = serve.run(
                deployment.bind(settings, identity(settings)), name=self._name, route_prefix=None
            )
        except BaseException as error:
            self.close()
            if isinstance(error, RuntimeError):
                raise DeviceError("A replica did not start. Ray's log, above, has the cause.") from None
            raise
        self._streaming: Any = self._handle.options(stream=True)

    def close(self) -> None:
        import ray
        from ray import serve

        if not self._own_cluster:
            serve.delete(self._name)
        ray.shutdown()

    def sizes(self) -> Sizes:
        """Returns those of one replica."""
        sizes: Sizes = self._handle.sizes.remote().result()
        return sizes

    async def reply(
        self, route: str, body: bytes = b"", credential: bytes = b""
    ) -> AsyncGenerator[Piece, None]:
        if route in ROUTES:
            async with contextlib.aclosing(self._forward(route, body, credential)) as pieces:
                async for piece in pieces:
                    yield piece
            return
        try:
            async with asyncio.timeout(_STATUS_SECONDS):
                if route == "metrics":
                    whole = await self._metrics()
                else:
                    whole = b"".join([piece.data async for piece in self._forward(route, b"", b"")])
        except TimeoutError:
            raise ApiError(503, "No replica answers.") from None
        yield Piece(whole)

    async def _forward(self, route: str, body: bytes, credential: bytes) -> AsyncGenerator[Piece, None]:
        """If the replica dies before the client has heard from it, another starts the request again."""
        from ray.exceptions import RayActorError
        from ray.serve.exceptions import BackPressureError

        started = False
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(attempt * _RETRY_SECONDS)
            response = self._streaming.reply.remote(route, body, credential)
            try:
                async for piece in response:
                    if isinstance(piece, ApiError):
                        raise piece
                    started = True
                    yield piece
                return
            except RayActorError:
                if started:
                    break
            except BackPressureError:
                raise queue_full() from None
            except (asyncio.CancelledError, GeneratorExit):
                response.cancel()
                raise
        raise ApiError(503, "The replica that ran this request was lost. Send it again.", code="replica_lost")

    async def _metrics(self) -> bytes:
        reports = await self._handle.broadcast("metrics").results_async(return_exceptions=True)
        return generate_latest(_Merged(report for report in reports if isinstance(report, tuple)))


class _Merged(Collector):
    """The metrics of every replica, told apart by a label."""

    def __init__(self, reports: Iterable[tuple[str, str]]) -> None:
        self._families: dict[str, Metric] = {}
        for replica, text in reports:
            for family in text_string_to_metric_families(text):
                empty = Metric(family.name, family.documentation, family.type)
                merged = self._families.setdefault(family.name, empty)
                for sample in family.samples:
                    merged.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()
