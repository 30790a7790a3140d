"""vLLM's metrics, under its names.

They are counted here because a request has exactly one gateway, which sees each of its tokens exactly
once, whatever crashes. So sums over gateways are right.
"""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

from fourstroke.v1 import request_pb2
from fourstroke.v1.scheduler_pb2 import Load

FINISH_REASONS = {
    request_pb2.FINISH_END_TOKEN: "stop",
    request_pb2.FINISH_STOP_STRING: "stop",
    request_pb2.FINISH_LENGTH: "length",
    request_pb2.FINISH_REPETITION: "repetition",
    request_pb2.FINISH_ABORTED: "abort",
    request_pb2.FINISH_ERROR: "error",
}
# The bucket edges are vLLM's, so that histograms of both servers can be added up.
_UNDER_A_SECOND = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75)
_FIRST_TOKEN = (*_UNDER_A_SECOND, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560)
_PER_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_PER_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_TOKENS = [base * 10**power for power in range(7) for base in (1, 2, 5)][:-1]
_BYTES = [millions * 1e6 for millions in (1, 5, 10, 20, 40, 60, 80, 100, 150, 200)]


class Metrics:
    def __init__(self, model_name: str) -> None:
        registry = self._registry = CollectorRegistry()
        self._reported_running = 0
        self.model_name = model_name

        def counter(name: str, description: str) -> Counter:
            return Counter(f"vllm:{name}", description, ["model_name"], registry=registry).labels(model_name)

        def gauge(name: str, description: str) -> Gauge:
            return Gauge(f"vllm:{name}", description, ["model_name"], registry=registry).labels(model_name)

        def histogram(name: str, description: str, edges: Sequence[float]) -> Histogram:
            family = Histogram(f"vllm:{name}", description, ["model_name"], buckets=edges, registry=registry)
            return family.labels(model_name)

        self.running = gauge("num_requests_running", "This gateway's requests that hold cache blocks.")
        self.waiting = gauge("num_requests_waiting", "This gateway's requests that wait for cache blocks.")
        self.cache_usage = gauge(
            "kv_cache_usage_perc", "Share of all cache blocks that requests hold, 0 to 1."
        )
        self.former_cache_usage = gauge("gpu_cache_usage_perc", "The former name of kv_cache_usage_perc.")
        self.preemptions = counter("num_preemptions", "Times that a request had to give up its blocks.")
        self.corrupted = counter("corrupted_requests", "Requests that failed on NaN or infinite logits.")
        self.drafts = counter("spec_decode_num_drafts", "Times that a request's drafts were verified.")
        self.draft_tokens = counter("spec_decode_num_draft_tokens", "Drafts that were verified.")
        self.accepted_tokens = counter("spec_decode_num_accepted_tokens", "Drafts that were accepted.")
        self._accepted_per_pos = Counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Drafts that were accepted, by their position.",
            ["model_name", "position"],
            registry=registry,
        )
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones too.")
        self.generation_tokens = counter("generation_tokens", "Generated tokens.")
        self.cache_queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self.cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the device's cache.")
        self.tier_queries = counter("external_prefix_cache_queries", "Prompt tokens sought in host memory.")
        self.tier_hits = counter("external_prefix_cache_hits", "Prompt tokens restored from host memory.")
        self._transfers = {
            kind == "load": (
                counter(f"kv_offload_{kind}_bytes", f"Bytes copied {way} host memory."),
                counter(f"kv_offload_{kind}_time", f"Seconds that copies {way} host memory took."),
                histogram(f"kv_offload_{kind}_size", f"Bytes of one transfer {way} host memory.", _BYTES),
            )
            for kind, way in (("load", "from"), ("store", "to"))
        }
        self._tier_usage = Gauge(
            "fourstroke_kv_offload_usage",
            "Share of host memory that holds blocks, 0 to 1.",
            registry=registry,
        )
        self._lost_blocks = Counter(
            "fourstroke_kv_offload_lost_blocks",
            "Blocks that were computed again because a load met a torn or foreign one.",
            registry=registry,
        )
        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN
        )
        self.between_tokens = histogram(
            "inter_token_latency_seconds", "Between a request's outputs.", _PER_TOKEN
        )
        self.per_token = histogram(
            "request_time_per_output_token_seconds",
            "A request's mean time per token after its first.",
            _PER_TOKEN,
        )
        self.latency = histogram(
            "e2e_request_latency_seconds", "From arrival to the last token.", _PER_REQUEST
        )
        self.queue_time = histogram(
            "request_queue_time_seconds", "Waiting for cache blocks at first.", _PER_REQUEST
        )
        self.prefill_time = histogram(
            "request_prefill_time_seconds", "From then to the first token.", _PER_REQUEST
        )
        self.decode_time = histogram(
            "request_decode_time_seconds", "From the first token to the last.", _PER_REQUEST
        )
        self.prompt_size = histogram("request_prompt_tokens", "Prompt tokens of a request.", _TOKENS)
        self.output_size = histogram("request_generation_tokens", "Generated tokens of a request.", _TOKENS)
        self.longest_choice = histogram(
            "request_max_num_generation_tokens", "Generated tokens of a call's longest choice.", _TOKENS
        )
        finished = Counter(
            "vllm:request_success", "Finished requests.", ["model_name", "finished_reason"], registry=registry
        )
        self.finished = {reason: finished.labels(model_name, reason) for reason in FINISH_REASONS.values()}
        self.ready = Gauge("fourstroke_ready", "1 if a request would be served now.", registry=registry)
        self.paused = Gauge(
            "fourstroke_paused_requests", "Requests that wait for their client to read.", registry=registry
        )
        self._cache_shape = Gauge(
            "vllm:cache_config_info",
            "The cache's shape.",
            ["block_size", "num_gpu_blocks"],
            registry=registry,
        )

    def collect(self, open_requests: int, ready: bool) -> Iterable[Metric]:
        # The scheduler's report is a little older than the count of open requests.
        self.running.set(min(self._reported_running, open_requests))
        self.waiting.set(max(open_requests - self._reported_running, 0))
        self.ready.set(ready)
        return self._registry.collect()

    def show(self, load: Load) -> None:
        self._reported_running = load.running
        self.preemptions.inc(load.events.preemptions)
        counts = load.events.speculation
        self.drafts.inc(counts.drafts)
        self.draft_tokens.inc(counts.draft_tokens)
        self.accepted_tokens.inc(counts.accepted_tokens)
        # A position that was verified shows even if it was never accepted.
        by_position = zip_longest(counts.accepted_tokens_per_pos, counts.draft_tokens_per_pos, fillvalue=0)
        for position, (accepted, _) in enumerate(by_position):
            self._accepted_per_pos.labels(self.model_name, position).inc(accepted)
        for transfer in load.events.transfers:
            moved, seconds, sizes = self._transfers[transfer.is_load]
            moved.inc(transfer.bytes)
            seconds.inc(transfer.seconds)
            sizes.observe(transfer.bytes)
            self._lost_blocks.inc(transfer.lost_blocks)
        self._tier_usage.set(load.filled_tier_entries / max(load.tier_entries, 1))
        for gauge in (self.cache_usage, self.former_cache_usage):
            gauge.set(load.held_blocks / max(load.blocks, 1))
        self._cache_shape.clear()
        if load.blocks:
            self._cache_shape.labels(load.block_size, load.blocks).set(1)
