"""Who is let in: secrets, TLS, and services or records of another model."""

import shutil
import signal
import subprocess

import grpc
import httpx
import pytest
import trustme

from fourstroke.common.rpc.link import IDENTITY_KEY, SECRET_KEY, secret_proof
from fourstroke.common.settings import ServiceSettings
from fourstroke.v1 import detok_pb2_grpc, scheduler_pb2_grpc, worker_pb2, worker_pb2_grpc
from fourstroke.v1.identity_pb2 import Identity
from tests.support.checkpoints import write_checkpoint
from tests.support.cluster import Cluster
from tests.support.server import FOURSTROKE, PROBES, clean_environment, eventually, is_ready
from tests.support.streams import CLIENT

SECRET = "sésame"
PROOF = (SECRET_KEY, secret_proof(ServiceSettings(rpc_secret=SECRET)))
ONE_OF_EACH = ("worker0", "scheduler0", "detok0", "gateway0")


def complete(cluster, **fields):
    return CLIENT.post(f"{cluster.url}/v1/completions", json={"prompt": "Hello", "max_tokens": 2, **fields})


def obstacle(url):
    try:
        return PROBES.get(f"{url}/ready").text
    except httpx.TransportError:
        return ""


@pytest.fixture(scope="module")
def cluster(folder):
    with Cluster(folder, *ONE_OF_EACH, "worker1", "gateway1", rpc_secret=SECRET) as cluster:
        spares, cluster.names = cluster.names[-2:], cluster.names[:-2]
        cluster.start_all().settle()
        cluster.names += spares
        yield cluster


def calls(cluster, name):
    channel = grpc.insecure_channel(cluster.address(name), [("grpc.enable_http_proxy", 0)])
    if name == "worker0":
        stub = worker_pb2_grpc.WorkerServiceStub(channel)
        yield lambda **options: stub.Describe(worker_pb2.DescribeRequest(), **options)
        yield lambda **options: stub.Prepare(worker_pb2.PrepareRequest(), **options)
        streams = [stub.Run]
    elif name == "detok0":
        streams = [detok_pb2_grpc.DetokServiceStub(channel).Decode]
    else:
        stub = scheduler_pb2_grpc.SchedulerServiceStub(channel)
        streams = [stub.Submit, stub.Follow]
    for stream in streams:
        yield lambda stream=stream, **options: list(stream(iter([]), **options))


@pytest.mark.parametrize("name", ONE_OF_EACH[:3])
@pytest.mark.parametrize(
    ("metadata", "code", "words"),
    [
        ([], grpc.StatusCode.UNAUTHENTICATED, "--rpc-secret"),
        ([(SECRET_KEY, b"guess")], grpc.StatusCode.UNAUTHENTICATED, "--rpc-secret"),
        (
            [PROOF, (IDENTITY_KEY, Identity(protocol=2).SerializeToString())],
            grpc.StatusCode.FAILED_PRECONDITION,
            "protocol version (2 against 1)",
        ),
    ],
)
def test_every_method_refuses_a_stranger(cluster, name, metadata, code, words):
    for call in calls(cluster, name):
        with pytest.raises(grpc.RpcError) as refusal:
            call(metadata=metadata, timeout=60)
        assert refusal.value.code() == code and words in refusal.value.details()
    assert complete(cluster).status_code == 200


def test_a_gateway_with_another_tokenizer_is_refused_by_name(cluster, folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    with (other / "tokenizer.json").open("a") as file:
        file.write("\n")
    cluster.start("gateway1", model=other)
    eventually(
        lambda: (
            "differs from the scheduler in its tokenizer" in obstacle(f"http://{cluster.address('gateway1')}")
        )
    )
    cluster.signal("gateway1", signal.SIGKILL)


def test_a_worker_with_other_weights_is_refused_by_name_beside_the_old_ones(cluster, tmp_path):
    other = write_checkpoint(tmp_path, seed=1, num_hidden_layers=2)
    cluster.start("worker1", model=other, block_size=32, dtype="float32", attention_backend="reference")
    log = eventually(lambda: "differs" in (log := cluster.log("scheduler0")) and log)
    assert "model weights" in log and "model config" not in log
    assert "cache" not in next(line for line in log.splitlines() if "differs" in line)
    assert cluster.metrics("scheduler")("fourstroke_worker_groups") == 1
    cluster.signal("worker1", signal.SIGKILL)


def test_near_maxmemory_new_requests_get_503_and_admitted_ones_finish(cluster):
    body = {"prompt": "Hello", "max_tokens": 1500, "ignore_eos": True, "stream": True}
    with CLIENT.stream("POST", f"{cluster.url}/v1/completions", json=body) as admitted:
        cluster.redis.config_set("maxmemory", 100_000)
        refusal = eventually(lambda: (reply := complete(cluster)).status_code != 200 and reply)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert "maxmemory" in refusal.text
        assert b'"finish_reason":"length"' in admitted.read()
    cluster.redis.config_set("maxmemory", 0)
    eventually(lambda: complete(cluster).status_code == 200)


def test_links_and_redis_work_over_tls_with_passwords(folder, tmp_path):
    authority, files = (
        trustme.CA(),
        {name: tmp_path / f"{name}.pem" for name in ("ca", "cert", "key", "other")},
    )
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(files["ca"])
    certificate.cert_chain_pems[0].write_to_path(files["cert"])
    certificate.private_key_pem.write_to_path(files["key"])
    trustme.CA().cert_pem.write_to_path(files["other"])
    tls = {f"rpc_tls_{name}": files[name] for name in ("ca", "cert", "key")}
    with Cluster(folder, *ONE_OF_EACH, "gateway1", rpc_secret=SECRET, **tls) as cluster:
        port = cluster.ports["redis"]
        cluster.redis_flags = [
            "--port",
            "0",
            "--tls-port",
            str(port),
            "--tls-auth-clients",
            "no",
            "--requirepass",
            "hunter2",
        ]
        cluster.redis_flags += ["--tls-cert-file", files["cert"], "--tls-key-file", files["key"]]
        url = cluster.settings["redis_url"] = f"rediss://:hunter2@127.0.0.1:{port}?ssl_ca_certs={files['ca']}"
        cluster.start("gateway1", rpc_tls_ca=files["other"])
        cluster.start_all()
        eventually(lambda: is_ready(cluster.url))
        assert complete(cluster).status_code == 200
        assert cluster.health("worker0") is None, "It speaks nothing but TLS."
        eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in obstacle(f"http://{cluster.address('gateway1')}"))

        cluster.signal("scheduler0", signal.SIGKILL)
        cluster.start("scheduler0", redis_url=url.replace("hunter2", "hunter3"))
        assert cluster.processes["scheduler0"].wait(60) == 2
        assert "Redis refused the user or password" in cluster.log("scheduler0")
        assert not any("hunter" in cluster.log(name) for name in ONE_OF_EACH)


@pytest.mark.parametrize("service", ["scheduler", "worker"])
def test_listening_beyond_loopback_needs_a_secret(service):
    command = [*FOURSTROKE, service, f"--{service}-listen", "0.0.0.0:1"]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert "Other hosts could reach 0.0.0.0:1: give every service the same --rpc-secret." in done.stderr
