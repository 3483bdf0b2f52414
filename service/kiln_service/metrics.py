"""Prometheus metrics. Counters are this process's own; gauges come from the database at each scrape."""

import time
from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy.exc import SQLAlchemyError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kiln.spec.job import State
from kiln.store import Store


class Metrics:
    def __init__(self, store: Store) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "kiln_http_requests", "Requests answered.", ["method", "route", "status"], registry=registry
        )
        self.latency = Histogram(
            "kiln_http_request_seconds",
            "The time until an answer starts.",
            ["method", "route"],
            registry=registry,
        )
        self.submissions = Counter(
            "kiln_submissions",
            "Accepted requests: queued, cached or replayed.",
            ["outcome"],
            registry=registry,
        )
        self.upload_bytes = Counter("kiln_upload_bytes", "Bytes of accepted files.", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(_StoreCollector(store))


class CountRequests:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        counted = False

        def count(status: int) -> None:
            nonlocal counted
            counted = True
            # A caller must not be able to mint labels, so this is the route's template and never the path.
            route = getattr(scope.get("route"), "path", "other")
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            self._metrics.requests.labels(method, route, status).inc()
            self._metrics.latency.labels(method, route).observe(time.perf_counter() - started)

        async def counting_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                count(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, counting_send)
        except Exception:
            if scope["type"] == "http" and not counted:
                count(500)
            raise


class _StoreCollector(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            gauges = self._gauges()
        except SQLAlchemyError:
            gauges = []
        yield GaugeMetricFamily(
            "kiln_database_up", "Whether this scrape could read the database.", bool(gauges)
        )
        yield from gauges

    def _gauges(self) -> list[GaugeMetricFamily]:
        tally = self._store.jobs.tally()
        states = {state.value: tally.by_state.get(state, 0) for state in State}
        depths = {queue: depth for queue, (depth, _) in tally.waiting.items()}
        ages = {queue: age for queue, (_, age) in tally.waiting.items()}
        live = self._store.workers.live()
        workers = Tally(target for worker in live if not worker.problem for target in worker.targets)
        return [
            _gauge("kiln_jobs", "Stored jobs.", "state", states),
            _gauge("kiln_queued_jobs", "Jobs that wait.", "queue", depths),
            _gauge("kiln_oldest_queued_seconds", "The age of the oldest job that waits.", "queue", ages),
            _gauge("kiln_workers", "Live workers that serve a target.", "target", workers),
            GaugeMetricFamily(
                "kiln_unwell_workers", "Live workers that take no jobs.", sum(bool(w.problem) for w in live)
            ),
        ]


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
