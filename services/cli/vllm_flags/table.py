"""Every flag of `vllm serve` 0.32 that is not ours, and some that older recipes still have.

A flag is ignored only where that can change neither an answer nor a protection.
"""

from typing import NamedTuple

ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpr": "--data-parallel-start-rank",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-sc": "--speculative-config",
    "--spec-method": "--speculative-config.method",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--enable-log-requests": "--log-requests",
    "--no-enable-log-requests": "--no-log-requests",
    "--disable-log-requests": "--no-log-requests",
    "--no-disable-log-requests": "--log-requests",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
    "--max-num-queued-reqs": "--max-queued-requests",
    "--sse-keep-alive-interval": "--keep-alive-interval",
}
# The short forms of the flags below.
SHORT_FORMS = {
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-O": "--optimization-level",
    "-ac": "--attention-config",
    "-dc": "--diffusion-config",
    "-asc": "--api-server-count",
    "-pcp": "--prefill-context-parallel-size",
    "-dpn": "--data-parallel-rank",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
}


class Topic(NamedTuple):
    """Flags that share a reason. Each field lists names, without their leading hyphens."""

    reason: str
    instead: str = ""  # what a refusal advises
    either: str = ""  # switches that are ignored in both forms
    only_on: str = ""  # switches whose --no- form is refused
    only_off: str = ""  # switches of which only the --no- form is ignored
    any_value: str = ""  # ignored whatever their value; NAME... takes several
    only_values: str = ""  # NAME=A,B is ignored with these values, and refused with others
    refused: str = ""


TOPICS = (
    # The model and its files
    Topic(
        "no code from a checkpoint is ever run",
        either="trust-remote-code",
        any_value="code-revision",
    ),
    Topic(
        "the checkpoint's config says how it is quantised",
        "Serve a checkpoint in FP8, NVFP4 or compressed-tensors, and leave this out",
        either="allow-deprecated-quantization",
        only_values="quantization=fp8,modelopt,modelopt_fp4,compressed-tensors",
        refused="quantization-config",
    ),
    Topic(
        "tokenizer.json is always used",
        "Name a folder that has one with --tokenizer; /v1/completions also takes token ids",
        only_off="skip-tokenizer-init tokens-only",
        only_values="tokenizer-mode=auto,hf,deepseek_v32",
    ),
    Topic(
        "the model's own config.json is read",
        "Change its fields with --hf-overrides",
        only_values="config-format=auto,hf",
        refused="hf-config-path rope-scaling rope-theta",
    ),
    Topic(
        "models with sliding windows or state-space layers do not load",
        either="""disable-sliding-window swa-bounded-replay disable-hybrid-kv-cache-manager use-replayssm
            kv-sharing-fast-prefill enable-mamba-cache-stochastic-rounding
            enable-mamba-shared-prefix-checkpoint""",
        any_value="""mamba-backend mamba-ssu-algorithm mamba-cache-philox-rounds mamba-cache-dtype
            mamba-ssm-cache-dtype mamba-block-size mamba-cache-mode replayssm-buffer-len
            prefix-cache-retention-interval gdn-prefill-backend kda-prefill-backend kda-decode-backend""",
    ),
    Topic(
        "only models that write text token by token are served",
        "Serve other kinds with vLLM",
        either="enable-flash-late-interaction",
        only_off="enable-hc-sp",
        only_values="runner=auto,generate convert=auto,none task=auto,generate",
        refused="pooler-config diffusion-config engram-config",
    ),
    Topic(
        "only text is taken, and no URL or file is ever read for a request",
        "Send text or token ids",
        either="""language-model-only interleave-mm-strings skip-mm-profiling mm-device-do-normalize
            disable-chunked-mm-input trust-request-mm-kwargs enable-shm-tensor-arena""",
        only_off="enable-mm-embeds enable-prompt-embeds mm-encoder-only",
        any_value="""limit-mm-per-prompt allowed-local-media-path allowed-media-domains... media-io-kwargs
            mm-processor-kwargs mm-processor-cache-gb mm-processor-cache-type mm-hasher-algorithm
            mm-shm-cache-max-object-size-mb mm-encoder-tp-mode mm-encoder-attn-backend mm-encoder-attn-dtype
            mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-path mm-encoder-fp8-scale-save-margin
            video-pruning-rate video-pruning-method mm-tensor-ipc mm-processor-device mm-ipc-gpu-memory-gb""",
        refused="ec-transfer-config ec-manager-config",
    ),
    Topic(
        "adapters are not applied",
        "Merge the adapter into the checkpoint, and serve that",
        only_off="""enable-lora enable-tower-connector-lora fully-sharded-loras specialize-active-lora
            enable-mixed-moe-lora-format enable-moe-shared-loras""",
        refused="""lora-modules max-loras max-lora-rank lora-dtype max-cpu-loras lora-target-modules
            default-mm-loras max-lora-cls-labels""",
    ),
    Topic(
        "there is one loader, with which each rank reads only its slices",
        "Remove the files that must not load from the model's folder",
        either="use-tqdm-on-load enable-ep-weight-filter",
        any_value="""model-loader-extra-config safetensors-load-strategy safetensors-prefetch-num-threads
            safetensors-prefetch-block-size pt-load-map-location max-parallel-loading-workers""",
        refused="ignore-patterns",
    ),
    Topic(
        "weights stay on the device",
        "Use more GPUs or a four-bit checkpoint; `fourstroke plan` says what fits",
        any_value="""offload-backend cpu-offload-params... offload-num-in-group offload-prefetch-step
            offload-params...""",
        only_values="cpu-offload-gb=0 offload-group-size=0",
    ),
    Topic(
        "a worker neither sleeps nor takes new weights",
        "Stop it, or restart it with the new checkpoint",
        only_off="""enable-sleep-mode sleep-mode-offload-cudagraph enable-cumem-allocator
            enable-nccl-comm-suspend""",
        refused="sleep-preserve-parameter-names weight-transfer-config",
    ),
    # Kernels
    Topic(
        "--attention-backend chooses all kernels",
        "Use that, --dtype and --kv-cache-dtype",
        either="enable-flashinfer-autotune disable-cascade-attn",
        any_value="linear-backend moe-backend sparse-indexer-topk-backend ir-op-priority kernel-config",
        only_values="model-impl=auto,vllm device=auto",
        refused="attention-config additional-config",
    ),
    Topic(
        "nothing goes through torch.compile, and the worker chooses its own graphs",
        either="jit-monitor-verbose",
        any_value="""compilation-config optimization-level performance-mode cudagraph-capture-sizes...
            max-cudagraph-capture-size max-seq-len-to-capture jit-monitor-mode""",
    ),
    Topic(
        "a request's own seed decides its sampling",
        "Send `seed` with the request",
        only_off="use-fp64-gumbel",
        any_value="seed",
    ),
    Topic(
        "drafts come from the model's own draft layer, or from the prompt",
        "Use --speculative-config with the method mtp or ngram",
        refused="spec-model speculative-model num-speculative-tokens",
    ),
    # Scheduling and the cache
    Topic(
        "prefills are always chunked, and --decode-pace sizes them beside streams",
        either="enable-chunked-prefill long-prefill-token-threshold-adaptive",
        any_value="""long-prefill-token-threshold prefill-schedule-interval max-num-partial-prefills
            max-long-partial-prefills""",
    ),
    Topic(
        "the next step is always sent ahead, and its tokens are streamed at once",
        either="async-scheduling",
        any_value="stream-interval num-scheduler-steps",
    ),
    Topic(
        "a request is admitted, by priority and then by arrival, when all of it fits",
        either="scheduler-reserve-full-isl",
        any_value="watermark",
        only_values="scheduling-policy=fcfs,priority",
        instead="Send `priority` with the request",
    ),
    Topic(
        "the limits are counted in another way",
        "Use --max-num-seqs, --max-num-batched-tokens and --max-queued-tokens",
        refused="max-num-active-seqs max-num-scheduled-tokens max-num-queued-tokens",
    ),
    Topic(
        "all layers have one cache format, and its blocks one kind of digest",
        "Use --kv-cache-dtype and --block-size",
        only_off="calculate-kv-scales",
        any_value="prefix-caching-hash-algo prefix-match-unit",
        refused="kv-cache-dtype-skip-layers",
    ),
    Topic(
        "blocks leave a GPU only for its machine's host tier, and no events tell of them",
        "Use --kv-offloading-size, and one scheduler for several groups with --worker-address",
        any_value="swap-space",
        only_values="kv-offloading-backend=native",
        refused="kv-transfer-config kv-events-config",
    ),
    # Ranks
    Topic(
        "ranks are always plain processes",
        "Span machines with --nnodes, --node-rank and --master-addr",
        only_off="ray-workers-use-nsight",
        only_values="distributed-executor-backend=mp,uni data-parallel-backend=mp",
    ),
    Topic(
        "one scheduler balances all data-parallel ranks",
        "Use --data-parallel-size-local, with --headless after the first machine",
        only_off="data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb",
        refused="""data-parallel-rank data-parallel-supervisor-port dp-supervisor-probe-interval-s
            dp-supervisor-probe-timeout-s dp-supervisor-probe-failure-threshold""",
    ),
    Topic(
        "each layout has one way of placing experts and exchanging rows, by default over NCCL",
        either="""disable-custom-all-reduce disable-nccl-for-dp-synchronization dcp-q-replicate enable-dbo
            enable-batch-sharded-sampling enable-eplb""",
        any_value="""all2all-backend dcp-comm-backend dcp-kv-cache-interleave-size cp-kv-cache-interleave-size
            dp-sync-interval ubatch-size dbo-decode-token-threshold dbo-prefill-token-threshold eplb-config
            expert-placement-strategy""",
    ),
    Topic(
        "tensor-parallel ranks already share out the rows of a prefill",
        "Use --tensor-parallel-size and --sequence-parallel-rows",
        only_values="prefill-context-parallel-size=1",
    ),
    Topic(
        "a worker group has a fixed size, and always restarts as a whole",
        "Add groups with --worker-address",
        either="enable-fault-tolerance",
        only_off="enable-elastic-ep",
        refused="elastic-ep-max-dp-size fault-tolerance-config",
    ),
    Topic(
        "collectives have no time-out of their own",
        "Use --step-timeout, --startup-stall-timeout and --hang-timeout",
        refused="distributed-timeout-seconds cpu-distributed-timeout-seconds",
    ),
    Topic(
        "ranks take the visible GPUs in order, and are bound to no cores",
        "Use CUDA_VISIBLE_DEVICES and numactl",
        only_off="numa-bind",
        refused="device-ids numa-bind-nodes numa-bind-cpus",
    ),
    Topic(
        "no plugin is loaded",
        "Use the built-in parsers, a request's `logit_bias` and `structured_outputs`, or a proxy",
        only_values="worker-cls=auto",
        refused="""middleware logits-processors io-processor-plugin reasoning-parser-plugin tool-parser-plugin
            scheduler-cls worker-extension-cls model-class-overrides watermark-config""",
    ),
    # Prompts and replies
    Topic(
        "only the server chooses the template, and text parts are always joined",
        "Use --chat-template and --default-chat-template-kwargs",
        only_off="trust-request-chat-template",
        only_values="chat-template-content-format=auto,string response-role=assistant",
    ),
    Topic(
        "the chat template says how the model reasons",
        "Use --reasoning-parser, or a request's `reasoning_effort`",
        only_on="enable-reasoning",
        only_values="anthropic-disabled-thinking-effort=auto",
        refused="reasoning-config",
    ),
    Topic(
        "llguidance enforces every grammar, as the request states it",
        "Use a request's `structured_outputs`, and a tool's `strict`",
        only_values="tool-strict-level=auto guided-decoding-backend=auto,guidance",
        refused="structured-outputs-config",
    ),
    Topic(
        "the model sees all tools of a request, and the server runs none",
        "Run tools in the client, and send only those that the model should see",
        only_off="exclude-tools-when-tool-choice-none",
        refused="tool-server",
    ),
    Topic(
        "usage always has cached_tokens",
        "Leave this out; a client sees only the hits of its own keys",
        only_on="enable-prompt-tokens-details",
    ),
    Topic(
        "a reply has only the extras that its request asks for",
        "Send `return_tokens_as_token_ids` or `logprobs`; /metrics and traces have the timings",
        only_off="""return-tokens-as-token-ids return-sampling-mask enable-trace-replay
            enable-per-request-metrics""",
        only_values="per-request-spec-decode-metrics=none",
        refused="fingerprint-mode fingerprint-value aux-output-config",
    ),
    # HTTP
    Topic(
        "the routes are fixed",
        "/openapi.json lists them; hide any with a proxy",
        either="cohere-is-reasoning-model",
        only_on="enable-server-load-tracking",
        only_off="disable-fastapi-docs enable-offline-docs enable-tokenizer-info-endpoint enable-scale-out",
        any_value="cohere-format",
    ),
    Topic(
        "the API is HTTP, at the root of --host and --port",
        "Put a proxy in front",
        only_off="grpc",
        refused="uds root-path grpc-port",
    ),
    Topic(
        "TLS takes only --ssl-certfile and --ssl-keyfile, which are read at start",
        "End TLS at a proxy for client certificates, other ciphers or renewal",
        only_off="enable-ssl-refresh",
        only_values="ssl-cert-reqs=0",
        refused="ssl-ca-certs ssl-ciphers",
    ),
    Topic(
        "a page that --allowed-origins names may use any method and header, but no cookie",
        "Send a key in Authorization, and narrow the rest with a proxy",
        only_off="allow-credentials",
        only_values='allowed-methods=["*"] allowed-headers=["*"]',
    ),
    Topic(
        "a request's URL and headers are limited to 64 KiB in all",
        "Set other limits with a proxy",
        refused="h11-max-incomplete-event-size h11-max-header-count",
    ),
    Topic(
        "a gateway is one process with its own threads; run more gateways instead",
        either="disable-frontend-multiprocessing",
        any_value="api-server-count renderer-num-workers",
    ),
    # Watching it
    Topic(
        "statistics go only to /metrics, whose series are fixed",
        either="""disable-log-stats aggregate-engine-logging enable-logging-iteration-details kv-cache-metrics
            cudagraph-metrics enable-mfu-metrics""",
        any_value="show-hidden-metrics-for-version kv-cache-metrics-sample custom-histogram-buckets",
    ),
    Topic(
        "--log-level, --log-format and --log-requests cover all services, and no prompt or answer is logged",
        "Use those, and keep texts in the client or a proxy",
        either="disable-uvicorn-access-log enable-log-deltas log-error-stack",
        only_off="enable-log-outputs",
        any_value="uvicorn-log-level disable-access-log-for-endpoints max-log-len",
        refused="logging-config log-config-file",
    ),
    Topic(
        "a trace always has the same spans, and a serving worker is not profiled",
        "Use --otlp-traces-endpoint, or `fourstroke profile`",
        only_off="enable-layerwise-nvtx-tracing",
        any_value="collect-detailed-traces...",
        refused="profiler-config",
    ),
    Topic(
        "settings come from flags and variables, and an unknown variable is named at start",
        "Give each as a flag or as its FOURSTROKE_ variable",
        only_off="fail-on-environ-validation",
        refused="config",
    ),
)
