"""What `/metrics` tells Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tilewave.engine.core import Engine
from tilewave.server.replies import Usage
from tilewave.server.served import Models

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, models: Models) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "tilewave_requests", "Requests to generate, by outcome.", ["outcome"], registry=registry
        )
        self.tokens = Counter(
            "tilewave_tokens", "Of prompts, cached among those, and generated.", ["kind"], registry=registry
        )
        self.first_token = Histogram(
            "tilewave_first_token_seconds", "From a request to its first token.", buckets=_SECONDS, registry=registry
        )

        def gauge(name: str, meaning: str, count: Callable[[Engine], int]) -> None:
            of_all = Gauge(f"tilewave_{name}", meaning, registry=registry)
            of_all.set_function(lambda: sum(count(served.engine) for served in models.loaded))

        gauge("models_loaded", "Models in memory.", lambda engine: 1)
        gauge("sequences_running", "Sequences in the engine.", lambda engine: len(engine.scheduler.running))
        gauge("sequences_waiting", "Sequences in the queue.", lambda engine: len(engine.scheduler.waiting))
        gauge("pages_in_use", "Pages and states that sequences hold.", lambda engine: engine.blocks_in_use)

    def count(self, usage: Usage, first_token_seconds: float | None) -> None:
        for kind, count in usage._asdict().items():
            self.tokens.labels(kind).inc(count)
        if first_token_seconds is not None:
            self.first_token.observe(first_token_seconds)
