"""One deployment as a team shares it and its operator sees it: over TLS, with a keys file and traces."""

import os
import secrets
import signal
import ssl
from datetime import datetime
from importlib.metadata import version

import anthropic
import httpx
import openai
import pytest
import redis
import trustme

from tests.api import models
from tests.api.client import CHAT, COMPLETIONS, ENDLESS, HI, MESSAGES, RESPONSES, Client, read_events
from tests.api.conftest import COMMON
from tests.support.collector import attributes, collecting
from tests.support.metrics import Metrics
from tests.support.server import Server, eventually

TENANTS = {
    "old": ("search", ""),
    "new": ("search", ""),
    "boss": ("operations", "admin = true"),
    "counted": ("counted", ""),
    "rare": ("rare", "requests_per_minute = 1"),
    "thrifty": ("thrifty", "tokens_per_minute = 300"),
    "single": ("single", "max_concurrent_requests = 1"),
}
KEYS = "".join(
    f'[[keys]]\nname = "{name}"\nkey = "SECRET-{key}"\n{more}\n' for key, (name, more) in TENANTS.items()
)


class Team:
    def __init__(self, server, folder, trust, collector):
        self.server, self.folder, self.trust, self.collector = server, folder, trust, collector
        self.clients = {}

    def __call__(self, key):
        if key not in self.clients:
            self.clients[key] = Client(self.server, self.folder, key and f"SECRET-{key}", verify=self.trust)
        return self.clients[key]

    def metrics(self):
        return Metrics(self.server.url, client=self(None))


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder, authority = models.write_random(tmp_path_factory.mktemp("team")), trustme.CA()
    certificate, trust = authority.issue_cert("127.0.0.1"), ssl.create_default_context()
    authority.configure_trust(trust)
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "keys.toml").write_text(KEYS)
    flags = (
        *(
            "--api-keys-file",
            folder / "keys.toml",
            "--api-key",
            "SECRET-plain",
            "--enable-force-include-usage",
        ),
        *("--ssl-certfile", folder / "cert.pem", "--ssl-keyfile", folder / "key.pem", "--log-level", "debug"),
    )
    flags += ("--no-enable-request-id-headers",)
    with collecting() as collector:
        server = Server(folder, *COMMON, *flags, env=collector.variables | {"OMP_NUM_THREADS": "1"})
        try:
            server.url = server.url.replace("http:", "https:")
            eventually(lambda: server.process.poll() is not None or server.url in server.log, 500)
            yield Team(server, folder, trust, collector)
        finally:
            server.stop()


def cached(client, prompt):
    return client.ask(COMPLETIONS, prompt=prompt, max_tokens=1)["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


def test_vllms_small_routes_need_no_key_and_only_tls_is_spoken(team):
    anyone = team(None)
    assert anyone.get("/ping").status_code == anyone.post("/ping").status_code == 200
    assert "x-request-id" not in anyone.get("/ping").headers
    assert anyone.get("/version").json() == {"version": version("fourstroke")}
    with team("old").opened(COMPLETIONS, **ENDLESS, n=2):
        assert anyone.get("/load").json() == {"server_load": 1}
    eventually(lambda: anyone.get("/load").json() == {"server_load": 0})
    with pytest.raises(httpx.TransportError):
        httpx.get(team.server.url.replace("https:", "http:") + "/ping", trust_env=False)


def test_a_stream_ends_with_its_usage_unasked(team):
    for path, fields in ((CHAT, {"messages": HI}), (COMPLETIONS, {"prompt": "Hi"})):
        *others, last = team("old").events(path, **fields, max_tokens=3, ignore_eos=True)
        assert last["usage"]["completion_tokens"] == 3 and not any("usage" in each for each in others)


def test_keys_of_one_tenant_share_prompts_and_responses(team):
    prompt = secrets.token_hex(50)
    assert [cached(team(key), prompt) > 0 for key in ("old", "new", "boss", "plain")] == [
        False,
        True,
        False,
        False,
    ]
    path = f"{RESPONSES}/{team('old').ask(RESPONSES, input='Hi', max_output_tokens=1)['id']}"
    assert [team(key).get(path).status_code for key in ("new", "boss", "plain")] == [200, 404, 404]


def test_only_an_admin_resets_the_prefix_cache(team):
    cached(team("old"), prompt := secrets.token_hex(50))
    assert [team(key).post("/reset_prefix_cache").status_code for key in (None, "old", "plain")] == [
        401,
        403,
        403,
    ]
    assert cached(team("old"), prompt) > 0
    assert team("boss").post("/reset_prefix_cache").json() == {"success": True}
    assert cached(team("old"), prompt) == 0


def test_a_changed_file_is_read_again_and_a_bad_one_changes_nothing(team):
    def opens(key):
        return team(key).get("/v1/models").status_code == 200

    file = team.folder / "keys.toml"
    file.write_text(KEYS.replace("SECRET-old", "SECRET-newer"))
    eventually(lambda: opens("newer") and not opens("old"))
    for spoil, message in (
        (lambda: file.write_text(KEYS.replace('"SECRET-old"', "SECRET-old")), "refused at line 3: not TOML"),
        (file.unlink, "No such file"),
    ):
        spoil()
        eventually(lambda message=message: message in team.server.log)
        assert opens("newer") and not opens(None) and team.metrics()("fourstroke_api_keys_file_ok") == 0
    file.write_text(KEYS)
    eventually(lambda: opens("old"))
    assert team.metrics()("fourstroke_api_keys_file_ok") == 1


def test_past_a_quota_each_sdk_raises_its_own_error(team):
    admitted = team("rare").post(CHAT, json={"messages": HI, "max_tokens": 1}).headers
    assert (admitted["x-ratelimit-limit-requests"], admitted["x-ratelimit-remaining-requests"]) == ("1", "0")
    options = {"api_key": "SECRET-rare", "max_retries": 0}
    asked = {"model": "served", "messages": HI, "max_tokens": 1, "stream": True}
    http = openai.DefaultHttpxClient(verify=team.trust, trust_env=False)
    with pytest.raises(
        openai.RateLimitError, match=r"requests_per_minute of 1\. Please try again in"
    ) as refused:
        openai.OpenAI(base_url=f"{team.server.url}/v1", http_client=http, **options).chat.completions.create(
            **asked
        )
    assert refused.value.code == "rate_limit_exceeded"
    assert 0 < int(refused.value.response.headers["retry-after"]) <= 60
    http = anthropic.DefaultHttpxClient(verify=team.trust, trust_env=False)
    with pytest.raises(anthropic.RateLimitError) as refused:
        anthropic.Anthropic(base_url=team.server.url, http_client=http, **options).messages.create(**asked)
    assert refused.value.body["error"]["type"] == "rate_limit_error"
    assert datetime.fromisoformat(refused.value.response.headers["anthropic-ratelimit-requests-reset"]).tzinfo


def test_only_new_tokens_use_up_a_quota(team):
    thrifty, prompt = team("thrifty"), secrets.token_hex(80) + "."
    assert [cached(thrifty, prompt) for _ in range(8)] == [0] + [160] * 7
    cached(thrifty, secrets.token_hex(1000))
    for path, body in ((RESPONSES, {"input": "Hi"}), (MESSAGES, {"messages": HI, "max_tokens": 1})):
        assert "tokens_per_minute" in thrifty.refusal(path, 429, **body, stream=True)["message"]


def test_one_request_at_a_time_is_never_refused_and_an_sdk_waits_its_turn(team):
    single = team("single")
    for stream in (False, True) * 5:
        single.chat(stream=stream, max_tokens=1)
    with single.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as running:
        statuses = []
        hooks = {"response": [lambda response: (statuses.append(response.status_code), running.close())]}
        http = openai.DefaultHttpxClient(verify=team.trust, trust_env=False, event_hooks=hooks)
        sdk = openai.OpenAI(base_url=f"{team.server.url}/v1", api_key="SECRET-single", http_client=http)
        sdk.with_options(max_retries=20).chat.completions.create(model="served", messages=HI, max_tokens=1)
    assert (statuses[0], statuses[-1]) == (429, 200)


def test_use_is_counted_by_tenant_and_replies_by_route_and_refusals_are_explained(team):
    counted, before = team("counted"), team.metrics()
    for _ in range(2):
        counted.ask(COMPLETIONS, prompt="x" * 40, max_tokens=5, n=2, ignore_eos=True)
    counted.refusal(COMPLETIONS, prompt="Hi", n=1000)
    counted.refusal(CHAT, 404, messages=HI, model="it's PRIVATE\nforged")
    team("wrong").refusal(MESSAGES, 401, messages=HI)
    counted.get(f"{RESPONSES}/PRIVATE")
    counted.request("PRIVATE", "/v1/models"), counted.get("/PRIVATE")

    after = team.metrics()
    tokens = {
        kind: after("fourstroke_tenant_tokens_total", tenant="counted", kind=kind)
        for kind in ("prompt", "cached", "generation")
    }
    assert tokens == {"prompt": 48, "cached": 32, "generation": 20}
    requests = [
        after("fourstroke_tenant_requests_total", tenant="counted", status=s) for s in ("200", "400", "404")
    ]
    assert requests == [2, 1, 1]
    replies = "fourstroke_http_requests_total"
    for handler, status, count in ((COMPLETIONS, "200", 2), (COMPLETIONS, "400", 1), (MESSAGES, "401", 1)):
        assert (
            after(replies, handler=handler, status=status) - before(replies, handler=handler, status=status)
            == count
        )
    assert after(replies, handler="/v1/responses/{response_id}", method="GET", status="404")
    assert after(replies, handler="none", method="GET", status="404") == 1
    assert after(replies, handler="none", method="other", status="400") == 1
    eventually(lambda: "Refused GET none with 404" in team.server.log)
    log = team.server.log
    assert "Refused POST /v1/completions with 400 for counted: n is 1000, and the limit is 128" in log
    assert "Refused POST /v1/messages with 401: The API key is missing or wrong" in log
    assert "PRIVATE" not in log + team(None).get("/metrics").text and "forged" not in log


def traced(client):
    trace_id = secrets.token_hex(16)
    client.headers["traceparent"] = f"00-{trace_id}-00f067aa0ba902b7-01"
    return trace_id


def test_a_request_is_one_trace_that_continues_the_callers(team):
    trace_id = traced(team("new"))
    team("new").chat(messages=[{"role": "user", "content": "PRIVATE"}], max_tokens=4, ignore_eos=True)
    root, inner = team.collector.trace(trace_id)
    assert (root.name, root.parent_span_id.hex()) == ("llm_request", "00f067aa0ba902b7")
    assert [span.name for span in inner] == ["render", "queue", "prefill", "decode"]
    assert {span.parent_span_id for span in inner} == {root.span_id}
    moments = [moment for span in inner for moment in (span.start_time_unix_nano, span.end_time_unix_nano)]
    moments = [root.start_time_unix_nano, *moments, root.end_time_unix_nano]
    assert moments == sorted(moments)
    facts = attributes(root)
    assert (facts["gen_ai.usage.completion_tokens"], facts["fourstroke.tenant"]) == (4, "search")

    trace_id = traced(team("new"))
    team("new").refusal(CHAT, 404, messages=HI, model="PRIVATE")
    root, _ = team.collector.trace(trace_id)
    assert root.status.code == root.status.STATUS_CODE_ERROR and root.status.message
    assert not any(b"PRIVATE" in each.SerializeToString() for each in team.collector.received)


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["detok", "scheduler", "worker", "redis"])
def test_a_recovery_is_a_span(team, lost):
    trace_id = traced(team("new"))
    with team("new").opened(COMPLETIONS, prompt="Go", max_tokens=1000, ignore_eos=True) as lines:
        next(lines)
        os.kill(team.server.pids()[lost], signal.SIGKILL)
        assert read_events(lines)[-1]["usage"]["completion_tokens"] == 1000
    _, inner = team.collector.trace(trace_id)
    assert [attributes(span)["fourstroke.lost"] for span in inner if span.name == "recovery"] == [lost]


def test_no_key_reaches_a_metric_a_log_a_trace_or_redis(team):
    with team("single").opened(COMPLETIONS, **ENDLESS), redis.Redis.from_url(team.server.redis_url) as store:
        store.config_set("rdbcompression", "no")
        stored = b"".join(key + (store.dump(key) or b"") for key in store.scan_iter())
    traces = b"".join(each.SerializeToString() for each in team.collector.received)
    assert b"fourstroke:quota:" in stored
    assert b"SECRET" not in stored + traces + team.server.log.encode() + team(None).get("/metrics").content
