"""Prometheus metrics. They are read off the server's own counts at each scrape, so a deleted model leaves none."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from twinfer.runtime.workers import ServingWorkers
from twinfer.service.models.repository import Repository
from twinfer.service.scheduling.scheduler import Scheduler
from twinfer.service.statistics import LATENCY_BOUNDS

_MODEL = ["name", "version"]

Counts = Counter[tuple[str | int, ...]]


class Metrics(Collector):
    def __init__(self, repository: Repository, scheduler: Scheduler, workers: ServingWorkers) -> None:
        self._repository = repository
        self._scheduler = scheduler
        self._workers = workers
        self._counters: dict[tuple[str, str, tuple[str, ...]], Counts] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def add_counter(self, name: str, description: str, labels: Sequence[str]) -> Counts:
        """Expose a protocol's own counter, and return its counts, which are keyed by the labels' values."""
        return self._counters.setdefault((name, description, tuple(labels)), Counter())

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for (name, description, labels), counts in self._counters.items():
            family = CounterMetricFamily(name, description, labels=labels)
            for values, count in counts.items():
                family.add_metric(list(map(str, values)), count)
            yield family
        waiting = GaugeMetricFamily("twinfer_queue_length", "Calls that wait", labels=[*_MODEL, "device"])
        for queue in self._scheduler.queues():
            if not queue.model.retired:
                waiting.add_metric([queue.model.name, str(queue.model.version), str(queue.device)], len(queue.waiting))
        deaths = CounterMetricFamily("twinfer_worker_deaths", "Serving workers that died", labels=["device"])
        for device, worker in list(self._workers.by_device.items()):
            deaths.add_metric([device], worker.deaths)
        yield from (waiting, deaths, *self._by_model(), *self._by_text_model())

    def _by_model(self) -> list[Metric]:
        calls = CounterMetricFamily("twinfer_inferences", "Inference calls", labels=[*_MODEL, "outcome"])
        stages = CounterMetricFamily("twinfer_stage_seconds", "Time in each stage", labels=[*_MODEL, "stage"])
        latency = HistogramMetricFamily("twinfer_inference_seconds", "Time of successful calls", labels=_MODEL)
        for model in self._repository.models():
            labels = [model.name, str(model.version)]
            tallies = model.statistics.stages
            for outcome in ("success", "fail"):
                calls.add_metric([*labels, outcome], getattr(tallies, outcome).count)
            for stage in ("queue", "compute_input", "compute_infer", "compute_output"):
                stages.add_metric([*labels, stage], getattr(tallies, stage).ns / 1e9)
            buckets = zip(map(floatToGoString, LATENCY_BOUNDS), accumulate(model.statistics.latencies), strict=True)
            latency.add_metric(labels, list(buckets), tallies.success.ns / 1e9)
        return [calls, stages, latency]

    def _by_text_model(self) -> list[Metric]:
        tokens = CounterMetricFamily("twinfer_tokens", "Tokens read and generated", labels=[*_MODEL, "kind"])
        first = HistogramMetricFamily("twinfer_time_to_first_token_seconds", "Wait for a first token", labels=_MODEL)
        rate = HistogramMetricFamily("twinfer_tokens_per_second", "Speed of each answer", labels=_MODEL)
        for model in self._repository.models():
            if not (text := model.statistics.text).prompt_tokens:
                continue
            labels = [model.name, str(model.version)]
            tokens.add_metric([*labels, "prompt"], text.prompt_tokens)
            tokens.add_metric([*labels, "generated"], text.generated_tokens)
            for family, histogram in ((first, text.first_token_seconds), (rate, text.tokens_per_second)):
                buckets = zip(map(floatToGoString, histogram.bounds), accumulate(histogram.counts), strict=True)
                family.add_metric(labels, list(buckets), histogram.total)
        return [tokens, first, rate]
