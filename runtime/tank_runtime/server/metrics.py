"""What /metrics reports."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from .driver import Driver

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics(Collector):
    """The engine's figures are read when they are asked for, so a step pays nothing for them."""

    def __init__(self, driver: Driver | None) -> None:
        self._driver, self._registry = driver, CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.requests = Counter(
            "tank_requests", "Requests, by how they ended.", ["outcome"], registry=self._registry
        )
        self.first_token = self._histogram(
            "tank_time_to_first_token_seconds", "From arrival to the first token."
        )
        self.duration = self._histogram("tank_request_seconds", "From arrival to the end of a whole reply.")

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        if self._driver is None:
            return
        engine = self._driver.engine
        scheduler, gauge, counter = engine.scheduler, GaugeMetricFamily, CounterMetricFamily
        pool = scheduler.pool
        yield gauge(
            "tank_tokens_per_second", "New tokens, over the last 10 s.", self._driver.tokens_per_second()
        )
        gaps = self._driver.token_gaps
        yield HistogramMetricFamily(
            "tank_inter_token_latency_seconds",
            "From one token of a sequence to its next.",
            buckets=gaps.buckets(),
            sum_value=gaps.total_seconds,
        )
        yield gauge("tank_queue_depth", "Sequences that wait to run.", engine.queued)
        yield gauge("tank_running_sequences", "Sequences that hold pages.", len(scheduler.running))
        yield gauge("tank_kv_pages_used", "Pages that running sequences hold.", pool.used / pool.parts)
        yield gauge("tank_kv_pages", "Pages that sequences can use.", pool.capacity / pool.parts)
        yield counter("tank_generated_tokens", "New tokens.", engine.generated_tokens)
        yield counter("tank_prompt_tokens", "Prompt tokens, cached ones included.", scheduler.prompt_tokens)
        yield counter(
            "tank_prefix_hit_tokens", "Prompt tokens from the prefix cache.", scheduler.cached_tokens
        )
        yield counter("tank_preemptions", "Times that a sequence gave up its pages.", scheduler.preemptions)
        if counts := engine.speculation.counts:
            yield counter("tank_proposed_tokens", "Tokens that were proposed.", counts.proposed)
            yield counter("tank_accepted_tokens", "Proposals that were accepted.", counts.accepted)
            yield gauge(
                "tank_accepted_tokens_per_step",
                "For one sequence, since the start.",
                counts.accepted_per_step,
            )

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, buckets=_SECONDS, registry=self._registry)
