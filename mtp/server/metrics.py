"""What the server has done: for Prometheus, and a line in the log for each answer."""

import sys
import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mtp.server.job import Job
from mtp.server.worker import Worker

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100)


class Metrics:
    def __init__(self, worker: Worker) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"mtp_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"mtp_{name}_seconds", text, buckets=_SECONDS, registry=registry)

        def cache_bytes() -> int:
            return 0 if (cache := worker.engine.prefix_cache) is None else cache.nbytes

        self.requests = counter("requests", "Requests to the model", "status")
        self._prompt = counter("prompt_tokens", "Tokens of the prompts that were answered")
        self._cached = counter("cached_tokens", "Those of them that the prefix cache had")
        self._new = counter("generated_tokens", "Tokens of answers")
        self._passes = counter("passes", "Passes of the model, for each sequence in them")
        self._drafted = counter("drafted_tokens", "Drafts that were verified", "source")
        self._accepted = counter("accepted_tokens", "Drafts that were accepted", "source")
        self._wait = histogram("first_token", "Time to the first token")
        self._duration = histogram("request", "Time to the last token")
        for name, text, read in (
            ("running_sequences", "Sequences in the engine", lambda: worker.engine.running),
            ("waiting_requests", "Prompts that wait for room", lambda: worker.waiting),
            ("prefix_cache_bytes", "The prefix cache's size", cache_bytes),
        ):
            Gauge(f"mtp_{name}", text, registry=registry).set_function(read)

    def record(self, job: Job) -> None:
        if job.first_token is None:
            return
        now, wait, prompt = time.perf_counter(), job.first_token - job.arrival, len(job.prompt.ids)
        passes = sum(stats.passes for stats in job.stats) or job.new_tokens
        self._prompt.inc(prompt)
        self._cached.inc(job.cached_tokens)
        self._new.inc(job.new_tokens)
        self._passes.inc(passes)
        self._wait.observe(wait)
        self._duration.observe(now - job.arrival)
        for stats in job.stats:
            for source, count in stats.drafted_by_source.items():
                self._drafted.labels(source).inc(count)
                self._accepted.labels(source).inc(stats.accepted_by_source[source])
        later = job.new_tokens - len(job.choices)
        rate = f", {later / (now - job.first_token):.1f} per second" if later > 0 else ""
        print(
            f"mtp: {job.new_tokens} tokens in {passes} passes of the model{rate}, after {wait:.2f} "
            f"s for a prompt of {prompt} ({job.cached_tokens} cached)",
            file=sys.stderr,
        )
