"""The gateway's flags."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fourstroke.common.formats import BY_PARSER_NAME
from fourstroke.common.settings import (
    ModelSettings,
    RedisSettings,
    integer,
    keys,
    one_of,
    option,
    positive_number,
    redis_address,
    several,
    switch,
)


def json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise ValueError("expected a JSON object")


def origins(text: str) -> tuple[str, ...]:
    """Set apart by commas, or a JSON list as vLLM takes it. They are spelt as browsers send them."""
    return tuple(origin.strip('"').rstrip("/").lower() for origin in several(text.strip().strip("[]")))


@dataclass(frozen=True)
class GatewaySettings(ModelSettings, RedisSettings):
    host: str = option("127.0.0.1", str, "address that the HTTP API listens on")
    port: int = option(8000, integer(1, 65535), "port that the HTTP API listens on")
    served_model_name: tuple[str, ...] = option((), several, "names that clients use; MODEL if absent")
    scheduler_address: tuple[str, ...] = option(("127.0.0.1:8101",), several, "where the scheduler listens")
    detok_address: tuple[str, ...] = option(("127.0.0.1:8103",), several, "where the detoks listen")
    metrics_from: tuple[str, ...] = option((), several, "Unix sockets whose metrics /metrics shows as well")

    chat_template: str | None = option(None, str, "a Jinja file, or its text, to use instead of the model's")
    default_chat_template_kwargs: Mapping[str, Any] | None = option(
        None, json_object, "template variables, as JSON, that a request may override"
    )
    tool_call_parser: str | None = option(
        None, one_of(*BY_PARSER_NAME), "format of tool calls; read from the template if absent"
    )
    reasoning_parser: str | None = option(
        None,
        one_of("glm45", "glm47", "qwen3", "deepseek_r1", "deepseek_v3"),
        "expect <think> tags even if the template has none",
    )
    enable_auto_tool_choice: bool = option(True, switch, "let the model decide whether to call a tool")
    enable_force_include_usage: bool = option(False, switch, "end every stream with its usage")
    enable_request_id_headers: bool = option(True, switch, "send X-Request-Id with every reply")
    otlp_traces_endpoint: str | None = option(None, str, "where OpenTelemetry traces are sent")
    override_generation_config: Mapping[str, Any] | None = option(
        None, json_object, "sampling defaults, as JSON, laid over those of --generation-config"
    )
    generation_config: str = option(
        "auto", str, "whose sampling defaults hold: auto for the model's, vllm for none, or a folder's"
    )

    response_redis_url: str | None = option(
        None, redis_address, "a Redis for stored responses alone; --redis-url if absent", secret=True
    )
    store_responses: bool = option(True, switch, "keep responses of /v1/responses in Redis")
    response_ttl: int = option(3600, integer(1), "seconds that a stored response outlives its last use")
    max_response_store_bytes: int | None = option(
        None, integer(1), "most that stored responses take in Redis; a share of its limit if absent"
    )
    response_purge_interval: int = option(
        60,
        integer(0),
        "seconds between purges of removed responses from Redis's append-only file; 0 is never",
    )

    api_key: tuple[str, ...] = option(
        (), keys, "keys of which a client must present one", secret=True, never_empty=True
    )
    api_keys_file: str | None = option(
        None, str, "a TOML file of named keys and their quotas, read again when it changes", never_empty=True
    )
    ssl_certfile: str | None = option(None, str, "PEM certificate; the API then speaks TLS", never_empty=True)
    ssl_keyfile: str | None = option(
        None, str, "PEM key, unless the certificate's file holds it", never_empty=True
    )
    allowed_origins: tuple[str, ...] = option((), origins, "web pages that may call, with commas; * is all")
    allowed_hosts: tuple[str, ...] = option(
        (), several, "names that a server with no key answers to, such as a proxy's; * is all"
    )
    keep_alive_interval: float = option(10.0, positive_number, "seconds of silence before a keep-alive event")
    timeout_keep_alive: int = option(
        620,
        integer(1),
        "seconds that a connection may idle between requests; keep it above a load balancer's",
    )
    read_timeout: float = option(
        60.0, positive_number, "seconds for a request's headers to arrive, and for each part of its body"
    )
    send_timeout: float = option(
        600.0, positive_number, "seconds for which a client may read none of its reply"
    )
    max_connections: int = option(
        16384, integer(1), "most open connections; further ones get 503, but for probes"
    )
    shutdown_timeout: int = option(30, integer(0), "seconds that requests get to finish after SIGTERM")
    recovery_timeout: float = option(
        60.0, positive_number, "seconds that requests wait for a lost service, not counting weights loading"
    )

    max_body_bytes: int = option(64 << 20, integer(1), "largest request body")
    max_json_depth: int = option(100, integer(8, 190), "deepest nesting of a request body")
    max_json_values: int = option(
        1 << 22, integer(1), "most values in a body; an array or object counts as 24, a key as 7"
    )
    max_n: int = option(128, integer(1), "most choices per prompt")
    max_sequences: int = option(1024, integer(1), "most prompts times choices in one request")
    max_expanded_bytes: int = option(
        256 << 20, integer(1, 512 << 20), "largest size of a request's prompts, grammar and tools, times n"
    )
    max_reply_bytes: int = option(
        384 << 20, integer(1), "most memory that one reply's tokens and logprobs take"
    )
    max_held_bytes: int = option(
        1 << 30, integer(1), "most memory that all requests hold; further ones get 503"
    )
    max_logprobs: int = option(20, integer(0), "most alternatives per scored token")
    max_stop_strings: int = option(256, integer(0), "most stop strings in a request")
    max_stop_length: int = option(1024, integer(1), "most characters in a stop string")
    max_tools: int = option(2048, integer(0), "most tools in a request")
    max_schema_bytes: int = option(1 << 20, integer(1), "largest schema or grammar, as JSON")
    max_tokenize_tokens: int = option(
        1 << 21, integer(1), "most tokens that are counted, tokenized or replayed without running the model"
    )
