"""The compose file, as docker-compose reads it and as far as it runs without an engine."""

import json
import re
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from deploy.stack import (
    DEPLOY,
    compose,
    image_settings,
    relocated,
    seconds,
    unknown_settings,
)
from harness.commands import output
from harness.server import BIN_DIR, ROOT, environment


@pytest.fixture(scope="module")
def services():
    return compose("gpu", "load", "train")["services"]


def mount_of(service, path):
    """The volume that holds this path of a container."""
    (mount,) = (v for v in service["volumes"] if Path(path).is_relative_to(v["target"]))
    return mount


def on_host(service, path):
    mount = mount_of(service, path)
    return Path(mount["source"]) / Path(path).relative_to(mount["target"])


def test_the_gpu_the_load_and_the_workers_start_only_when_asked_for():
    default = {"server", "prometheus", "grafana"}
    assert set(compose()["services"]) == default
    assert set(compose("gpu")["services"]) == default | {"server-gpu"}
    assert set(compose("load")["services"]) == default | {"load"}
    assert set(compose("train")["services"]) == default | {"worker"}


def test_logs_rotate_with_a_driver_that_podman_has(services):
    for service in services.values():
        if service.get("restart"):
            assert service["logging"]["driver"] == "json-file"
            assert service["logging"]["options"].keys() == {"max-size"}


def test_ports_are_distinct_and_on_loopback(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)


def test_build_targets_and_mounted_files_exist(services):
    stages = re.findall(r"^FROM \S+ AS (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    for service in services.values():
        assert "image" in service or service["build"]["target"] in stages
        for volume in service.get("volumes", []):
            assert volume["type"] == "volume" or Path(volume["source"]).is_dir()


def test_prometheus_and_grafana_find_their_files_and_peers(services):
    prometheus, grafana = services["prometheus"], services["grafana"]
    config = yaml.safe_load(on_host(prometheus, "/etc/prometheus/prometheus.yml").read_text())
    port = image_settings()["FANFOLD_METRICS_LISTEN"].split(":")[1]
    servers = [
        name for name, s in services.items() if "FANFOLD_STATE_DIR" in s.get("environment", {})
    ]
    assert config["scrape_configs"][0]["static_configs"][0]["targets"] == [
        f"{name}:{port}" for name in servers
    ]

    def provisioned(kind):
        (path,) = on_host(grafana, f"/etc/grafana/provisioning/{kind}").glob("*.yaml")
        return yaml.safe_load(path.read_text())

    (source,) = provisioned("datasources")["datasources"]
    assert source["url"] == f"http://prometheus:{prometheus['ports'][0]['target']}"
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]
    (provider,) = provisioned("dashboards")["providers"]
    home = on_host(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert list(on_host(grafana, provider["options"]["path"]).iterdir()) == [home]
    assert home.is_relative_to(DEPLOY)


@pytest.mark.parametrize("name", ["server", "server-gpu"])
def test_a_server_passes_its_health_check_and_keeps_its_state(
    services, name, start_server, new_root
):
    service = services[name]
    settings = image_settings() | service["environment"]
    assert not unknown_settings(settings)
    assert seconds(service["stop_grace_period"]) > seconds(settings["FANFOLD_DRAIN_TIMEOUT"])
    assert mount_of(service, settings["FANFOLD_STATE_DIR"])["type"] == "volume"

    env = relocated(settings, new_root())
    server = start_server(listen=(), metrics=None, env=env)
    assert output(BIN_DIR / "fanfold", "health", env=env) == "SERVING\n"
    output(BIN_DIR / "fanfold", "put", "w", "[1,2]", env=env)
    assert server.stop() == 0
    start_server(listen=(), metrics=None, env=env)
    kept = json.loads(output(BIN_DIR / "fanfold", "get", "w", "--json", env=env))
    assert kept["outputs"][0]["values"] == [1, 2]


def test_the_load_reaches_shared_memory_through_the_socket_volume(services, start_server, new_root):
    load, root = services["load"], new_root()
    socket = load["environment"]["FANFOLD_TARGET"].removeprefix("unix:")
    assert mount_of(load, socket)["source"] == mount_of(services["server"], socket)["source"]
    assert load["group_add"] == [re.search(r"USER \d+:(\d+)", (ROOT / "Dockerfile").read_text())[1]]

    env = relocated(image_settings() | services["server"]["environment"], root)
    server = start_server(listen=(), metrics=None, env=env)
    for path in socket, f"{socket}.shm":
        assert stat.filemode(Path(f"{root}{path}").stat().st_mode) == "srw-rw----"
    flags = [flag for flag in load["command"] if not flag.startswith("--duration=")]
    command = [BIN_DIR / load["entrypoint"][0], *flags, "--duration=50ms", "--warmup=0s"]
    output(*command, env=relocated(load["environment"], root))
    assert server.metric("fanfold_moved_bytes_total", path="shared_in") > 0


def test_the_workers_train_together(services, start_server, new_root):
    worker = services["worker"]
    assert (
        worker["environment"]["FANFOLD_TARGET"]
        == f"server:{services['server']['ports'][0]['target']}"
    )
    env = relocated(image_settings() | services["server"]["environment"], new_root())
    server = start_server(listen=(), metrics=None, env=env)

    def work(_):
        command = "python", DEPLOY / "train/worker.py", "--steps=40", "--pause=0.05"
        return output(*command, env={"FANFOLD_TARGET": server.tcp, "OPENBLAS_NUM_THREADS": "1"})

    with ThreadPoolExecutor() as pool:
        logs = list(pool.map(work, range(worker["deploy"]["replicas"])))
    assert all(float(log.split()[-1]) > 0.78 for log in logs)
    assert any("from ranks [0, 1, 2]" in log for log in logs)
    assert server.metric("fanfold_durable_steps_total", outcome="ok") >= 40


def test_the_check_under_an_engine_is_skipped_without_one(tmp_path):
    env = environment() | {"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    run = subprocess.run([ROOT / "scripts/check-compose"], env=env, capture_output=True, text=True)
    assert run.returncode == 77 and "no container engine" in run.stderr
