"""The deployment files, as their own tools read them and as fourstroke would."""

import dataclasses
import os
import re
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml
from starlette.responses import Response
from starlette.testclient import TestClient

from fourstroke.cli.main import COMMANDS, read_settings, settings_class
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import variable_name
from fourstroke.gateway.http.cross_site import RefuseForeignSites
from tests.deploy.tools import ROOT, manifests

SERVICES = ("gateway", "scheduler", "worker", "detok")
VARIABLES = {variable_name(field.name) for field in dataclasses.fields(settings_class("serve"))}


def settings_of(command, environment):
    assert {name for name in environment if name.startswith("FOURSTROKE_")} <= VARIABLES | {
        "FOURSTROKE_CACHE_DIR"
    }
    arguments = command[command.index("fourstroke") + 1 :]
    assert arguments[0] in COMMANDS
    return read_settings(arguments, dict(environment)).settings


@pytest.mark.parametrize("overrides", [(), ("compose.gpu.yaml",)])
def test_compose_is_closed_pinned_and_restarts(compose, overrides):
    services = compose(*overrides)
    assert set(services) == {*SERVICES, "secrets", "redis", "response-redis", "prometheus", "grafana"}
    once = services.pop("secrets")
    assert once["network_mode"] == "none" and once["image"] == services["redis"]["image"]
    published = {
        name: [port["host_ip"] for port in each["ports"]]
        for name, each in services.items()
        if "ports" in each
    }
    assert published == {name: ["127.0.0.1"] for name in ("gateway", "prometheus", "grafana")}
    stages = re.findall(r"^FROM .* AS (\S+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    for name, service in services.items():
        assert service["restart"] == "unless-stopped" and service["healthcheck"]["test"]
        assert "container_name" not in service, "It could not be scaled."
        if name in SERVICES:
            assert service["build"]["target"] in stages
            settings_of(service["command"], service["environment"])
        else:
            assert re.search(r":v?\d+\.\d+\.\d+", service["image"])
    gateway = services["gateway"]
    grace = int(gateway["stop_grace_period"].removesuffix("s"))
    assert grace > settings_of(gateway["command"], gateway["environment"]).shutdown_timeout


def test_one_variable_changes_the_model_of_every_service(compose):
    for overrides, variables, model in [
        ((), {}, None),
        ((), {"FOURSTROKE_MODEL": "some/model"}, "some/model"),
        (("compose.gpu.yaml",), {}, "zai-org/GLM-5.2-FP8"),
    ]:
        services = compose(*overrides, **variables)
        for name in ("gateway", "worker", "detok"):
            assert settings_of(services[name]["command"], services[name]["environment"]).model == model


@pytest.mark.parametrize("overrides", [(), ("compose.gpu.yaml",)])
def test_compose_waits_for_its_passwords_and_gives_only_stored_responses_a_disk(compose, overrides):
    services = compose(*overrides)
    for name in (*SERVICES, "redis", "response-redis"):
        assert services[name]["depends_on"]["secrets"]["condition"] == "service_completed_successfully"
        [mount] = [each for each in services[name]["volumes"] if each.get("source") == "secrets"]
        assert mount["read_only"]
    for name in SERVICES:
        own = settings_of(services[name]["command"], services[name]["environment"])
        assert own.rpc_secret is None and own.rpc_secret_file == "/secrets/rpc-secret"
    gateway = settings_of(services["gateway"]["command"], services["gateway"]["environment"])
    disks = {
        url: [each.get("source") for each in services[urlsplit(url).hostname]["volumes"]]
        for url in (gateway.redis_url, gateway.response_redis_url)
    }
    assert disks == {
        "redis://redis:6379": ["secrets", None, "host-tier"],
        "redis://response-redis:6379": ["secrets", "redis"],
    }


def test_compose_s_host_tier_is_private_memory_that_a_second_container_holds(compose):
    for overrides, size in (((), 0), (("compose.gpu.yaml",), 512)):
        services = compose(*overrides)
        own = settings_of(services["worker"]["command"], services["worker"]["environment"])
        holders = {
            name: (mount["target"], mount.get("read_only", False))
            for name, service in services.items()
            for mount in service["volumes"]
            if mount.get("source") == "host-tier"
        }
        assert holders == {"worker": (own.kv_offloading_path, False), "redis": ("/host-tier", True)}
        assert own.kv_offloading_size == size
    options = yaml.safe_load((ROOT / "compose.yaml").read_text())["volumes"]["host-tier"]["driver_opts"]
    user = re.findall(r"^USER (\d+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[0]
    assert options["type"] == "tmpfs" and {f"uid={user}", "mode=0700"} < set(options["o"].split(","))


def test_addresses_that_the_user_sets_win(compose):
    chosen = {"redis_url": "redis://own:1", "response_redis_url": "redis://own:2"}
    addresses = {f"{name}_address": f"{name}.own:3" for name in ("scheduler", "worker", "detok")}
    variables = {variable_name(name): value for name, value in (chosen | addresses).items()}
    services = compose(**variables)
    for name in SERVICES:
        assert variables.items() <= services[name]["environment"].items()


@pytest.mark.parametrize("variable", ["FOURSTROKE_API_KEY", "VLLM_API_KEY"])
def test_a_key_in_the_shell_reaches_compose_s_gateway_and_an_empty_one_stops_it(compose, variable):
    def keys(**variables):
        gateway = compose(**variables)["gateway"]
        return settings_of(gateway["command"], gateway["environment"]).api_key

    assert keys() == () and keys(**{variable: "k"}) == ("k",)
    with pytest.raises(StartupError, match=f"{variable} is set but empty"):
        keys(**{variable: ""})


def test_a_page_cannot_reach_compose_s_published_port_under_its_own_name(compose):
    gateway = compose()["gateway"]
    settings = settings_of(gateway["command"], gateway["environment"])
    client = TestClient(RefuseForeignSites(Response(), settings, on_loopback=False))
    hosts = ["localhost:8000", "gateway:8000", "172.18.0.5:8000", "page.example:8000"]
    assert [client.get("/", headers={"Host": host}).status_code for host in hosts] == [200, 200, 200, 403]


def test_the_front_image_s_dependencies_are_the_package_s_own():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(project["dependency-groups"]["front"]) < set(project["project"]["dependencies"])


@pytest.mark.parametrize("overlay", ["base", "multi-node"])
def test_the_manifests_build_and_their_commands_parse(overlay):
    objects = manifests(overlay)
    maps = {each["metadata"]["name"]: each["data"] for each in objects if each["kind"] == "ConfigMap"}
    services = {each["metadata"]["name"]: each["spec"] for each in objects if each["kind"] == "Service"}
    pods = [each["spec"]["template"] for each in objects if each["kind"] == "Deployment"]
    for group in (
        each["spec"]["leaderWorkerTemplate"] for each in objects if each["kind"] == "LeaderWorkerSet"
    ):
        group["leaderTemplate"]["metadata"]["labels"]["leaderworkerset.sigs.k8s.io/worker-index"] = "0"
        pods.append(group["leaderTemplate"])
        assert group["restartPolicy"] == "None", "New pods would lose the host tier."

    settings = {}
    for service in services.values():
        [pod] = [pod for pod in pods if service["selector"].items() <= pod["metadata"]["labels"].items()]
        [container] = pod["spec"]["containers"]
        assert container["readinessProbe"] and pod["spec"]["securityContext"]["runAsNonRoot"]
        if (name := container["name"]) in SERVICES:
            settings[name] = own = settings_of(
                container["command"], maps[container["envFrom"][0]["configMapRef"]["name"]]
            )
            port = service["ports"][0]["port"]
            if name == "worker":
                mounts = {each["mountPath"]: each["name"] for each in container["volumeMounts"]}
                tier = {"name": mounts[own.kv_offloading_path], "emptyDir": {"medium": "Memory"}}
                memory = int(container["resources"]["requests"]["memory"].removesuffix("Gi"))
                assert tier in pod["spec"]["volumes"] and memory > own.kv_offloading_size > 0
            if name == "gateway":
                assert (
                    own.port == port
                    and pod["spec"]["terminationGracePeriodSeconds"] > own.shutdown_timeout + 10
                )
            else:
                assert getattr(own, f"{name}_listen") == f"0.0.0.0:{port}"
    gateway, scheduler = settings["gateway"], settings["scheduler"]
    for address in (*gateway.scheduler_address, *gateway.detok_address, *scheduler.worker_address):
        host, port = address.split(":")
        assert (services[host]["clusterIP"], services[host]["ports"][0]["port"]) == ("None", int(port))
    assert settings["worker"].model == gateway.model == settings["detok"].model


def test_compose_s_gateway_takes_a_folder_of_keys_and_a_place_for_traces(compose, tmp_path):
    given = {"api_keys_file": "/keys/keys.toml", "otlp_traces_endpoint": "http://collector:4317"}
    variables = {variable_name(name): value for name, value in given.items()}
    for chosen, folder in (({}, ROOT / "deploy/keys"), ({"KEYS_FOLDER": str(tmp_path)}, tmp_path)):
        services = compose(**variables, **chosen)
        gateway = services["gateway"]
        assert given.items() <= vars(settings_of(gateway["command"], gateway["environment"])).items()
        mounts = [
            (name, mount["target"], mount["read_only"])
            for name, service in services.items()
            for mount in service["volumes"]
            if mount.get("source") == str(folder)
        ]
        assert mounts == [("gateway", "/keys", True)] and folder.is_dir()
        assert "redis" in gateway["depends_on"], "Quotas are kept there."


def test_an_overlay_gives_the_gateways_a_folder_of_keys_and_a_place_for_traces(tmp_path):
    ours = os.path.relpath(ROOT / "deploy/kubernetes", tmp_path)
    literals = ["FOURSTROKE_OTLP_TRACES_ENDPOINT=http://collector:4317"]
    overlay = {
        "resources": [f"{ours}/base"],
        "components": [f"{ours}/keys"],
        "configMapGenerator": [{"name": "fourstroke-front", "behavior": "merge", "literals": literals}],
    }
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    objects = {(each["kind"], each["metadata"]["name"]): each for each in manifests(tmp_path)}
    gateway, redis = (
        objects["Deployment", f"fourstroke-{name}"]["spec"]["template"] for name in ("gateway", "redis")
    )
    [container] = gateway["spec"]["containers"]
    shared, secret = container["envFrom"]
    own = {each["name"]: each["value"] for each in container["env"]}
    settings = settings_of(
        container["command"], objects["ConfigMap", shared["configMapRef"]["name"]]["data"] | own
    )
    assert settings.otlp_traces_endpoint == "http://collector:4317" and settings.response_redis_url
    mount = {"name": "keys", "mountPath": str(Path(settings.api_keys_file).parent), "readOnly": True}
    assert mount in container["volumeMounts"] and len(container["volumeMounts"]) == 2
    assert {"name": "keys", "secret": {"secretName": "fourstroke-keys"}} in gateway["spec"]["volumes"]

    # For quotas, it has the secret that holds FOURSTROKE_REDIS_URL, and may reach that Redis.
    policy = objects["NetworkPolicy", "fourstroke"]["spec"]
    [admitted] = [rule["from"][0]["podSelector"] for rule in policy["ingress"] if "ports" not in rule]
    assert secret == {"secretRef": {"name": "fourstroke"}} and "egress" not in policy
    assert admitted["matchLabels"].items() <= gateway["metadata"]["labels"].items()
    assert policy["podSelector"]["matchLabels"].items() <= redis["metadata"]["labels"].items()
