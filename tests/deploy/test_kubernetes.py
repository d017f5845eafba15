"""The manifests: against the schemas, against each other, and as processes on this machine."""

import copy
import functools
import re
from concurrent.futures import ThreadPoolExecutor

import kubernetes_validate
import pytest

from deploy.stack import image_settings, manifests, relocated, seconds, unknown_settings
from harness.certificates import Authority
from harness.commands import output
from harness.server import BIN_DIR, wait_until

OLDEST, NEWEST = "1.28", "1.37"


def of_kind(*kinds):
    return [manifest for manifest in manifests() if manifest["kind"] in kinds]


def pod_of(workload):
    pod = workload["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container, {entry["name"]: entry["value"] for entry in container["env"]}


def named(name, kind="Job"):
    (manifest,) = (m for m in of_kind(kind) if m["metadata"]["name"] == name)
    return manifest


def selected_by(labels):
    (workload,) = (
        w
        for w in of_kind("StatefulSet", "Deployment", "Job")
        if labels.items() <= w["spec"]["template"]["metadata"]["labels"].items()
    )
    return workload


@pytest.fixture
def mount(tmp_path, new_root):
    """Lays out a pod's Secrets and ConfigMaps as the kubelet would, and returns its root."""
    authority = Authority(tmp_path, "authority")
    cert, key = authority.issue("fanfold", "DNS:fanfold")
    tls = {"tls.crt": cert, "tls.key": key, "ca.crt": authority.cert}
    sources = {m["metadata"]["name"]: m["data"] for m in of_kind("ConfigMap")} | {
        "fanfold-tls": {name: path.read_text() for name, path in tls.items()},
        "fanfold-token": {"token": "0123456789abcdef"},
    }

    def mount(pod, container):
        root = new_root()
        folders = {m["name"]: root / m["mountPath"][1:] for m in container["volumeMounts"]}
        for volume in pod["volumes"]:
            if source := volume.get("secret") or volume.get("configMap"):
                files = sources[source.get("secretName") or source["name"]]
                folders[volume["name"]].mkdir(parents=True)
                for item in source.get("items") or [{"key": k, "path": k} for k in files]:
                    (folders[volume["name"]] / item["path"]).write_text(files[item["key"]])
        return root

    return mount


@pytest.fixture
def start_pod(mount, start_server):
    def start(workload, **overrides):
        pod, container, settings = pod_of(workload)
        env = relocated(image_settings() | settings, mount(pod, container)) | overrides
        return start_server(listen=(), metrics=None, env=env), env

    return start


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_every_manifest_fits_its_schema(version):
    assert {m["kind"] for m in manifests()} >= {"StatefulSet", "Deployment", "Job", "Service"}
    for manifest in manifests():
        assert kubernetes_validate.validate(manifest, version, strict=True) == version


def test_the_schemas_refuse_a_misspelled_field():
    manifest = copy.deepcopy(of_kind("StatefulSet")[0])
    pod_of(manifest)[1]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="readynessProbe"):
        kubernetes_validate.validate(manifest, NEWEST, strict=True)


def test_each_service_and_budget_selects_its_own_pods():
    image = image_settings()
    served = re.findall(r":(\d+)", image["FANFOLD_LISTEN"] + image["FANFOLD_METRICS_LISTEN"])
    for service in of_kind("Service"):
        workload = selected_by(service["spec"]["selector"])
        assert workload["metadata"]["name"] == service["metadata"]["name"]
        if workload["kind"] != "Job":
            ports = {p["name"]: str(p["containerPort"]) for p in pod_of(workload)[1]["ports"]}
            assert [ports[p["targetPort"]] for p in service["spec"]["ports"]] == served
    budgets = [b["spec"]["selector"]["matchLabels"] for b in of_kind("PodDisruptionBudget")]
    assert sorted(selected_by(b)["kind"] for b in budgets) == ["Deployment", "StatefulSet"]


def test_a_reducer_asks_for_room_to_spill_and_keeps_its_limits():
    _, container, settings = pod_of(named("fanfold-reducer", "StatefulSet"))
    mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
    assert {settings["FANFOLD_SPILL_DIR"], settings["FANFOLD_STATE_DIR"]} <= mounts
    assert "ephemeral-storage" in container["resources"]["requests"]
    assert container["resources"]["limits"].keys() == {"cpu", "memory"}


def test_the_job_names_every_reducer_and_its_own_first_pod():
    (reducers,), job = of_kind("StatefulSet"), named("fanfold-train")
    headless = [s["metadata"]["name"] for s in of_kind("Service") if s["spec"].get("clusterIP")]
    name, spec = reducers["metadata"]["name"], reducers["spec"]
    pod, container, settings = pod_of(job)
    assert sorted(headless) == [spec["serviceName"], pod["subdomain"]]
    assert settings["FANFOLD_TARGET"].split(",") == [
        f"{name}-{i}.{spec['serviceName']}:50051" for i in range(spec["replicas"])
    ]
    assert pod_of(named("fanfold-elastic"))[2].items() >= settings.items()
    assert f"--master-addr={job['metadata']['name']}-0.{pod['subdomain']}" in container["command"]
    assert f"--nnodes={job['spec']['completions']}" in container["command"]
    assert job["spec"]["parallelism"] == job["spec"]["completions"]


@pytest.mark.parametrize("kind", ["StatefulSet", "Deployment"])
def test_a_server_passes_its_probes_and_has_time_to_drain(kind, start_pod):
    (workload,) = of_kind(kind)
    pod, container, settings = pod_of(workload)
    assert not unknown_settings(settings)
    pause = container["lifecycle"]["preStop"]["exec"]["command"][1] if kind == "Deployment" else 0
    drain = seconds(settings["FANFOLD_DRAIN_TIMEOUT"])
    assert pod["terminationGracePeriodSeconds"] > int(pause) + drain

    server, env = start_pod(workload)
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        program, *arguments = container[probe]["exec"]["command"]
        assert output(BIN_DIR / program, *arguments, env=env) == "SERVING\n"
    assert server.stop() == 0


def test_the_example_job_trains_through_the_reducers(start_pod, mount, new_port):
    (reducers,), job = of_kind("StatefulSet"), named("fanfold-train")
    servers = [start_pod(reducers)[0] for _ in range(reducers["spec"]["replicas"])]
    pod, container, settings = pod_of(job)
    root = mount(pod, container)
    env = relocated(settings, root) | {"FANFOLD_TARGET": ",".join(s.tcp for s in servers)}
    port = new_port()

    def worker(rank):
        command = " ".join(container["command"][1:]).replace("$(JOB_COMPLETION_INDEX)", str(rank))
        command = re.sub(r"(--master-addr=)\S+", r"\g<1>127.0.0.1", command)
        command = re.sub(r"(--master-port=)\d+", rf"\g<1>{port}", command)
        words = command.replace(" /job/", f" {root}/job/").split()
        printed = output("python", "-m", "torch.distributed.run", *words, env=env, timeout=200)
        return float(re.search(rf"rank {rank}: .* (\S+)", printed)[1])

    with ThreadPoolExecutor() as pool:
        errors = list(pool.map(worker, range(job["spec"]["completions"])))
    assert len(set(errors)) == 1 and errors[0] < 1e-3
    assert all(s.metric("fanfold_rounds_total", outcome="completed") >= 40 for s in servers)


def test_the_elastic_job_loses_no_step_when_pods_are_killed(
    start_pod, start_server, mount, new_port
):
    (reducers,), job = of_kind("StatefulSet"), named("fanfold-elastic")
    pods = []
    for _ in range(reducers["spec"]["replicas"]):
        server, env = start_pod(reducers, FANFOLD_LISTEN=f"127.0.0.1:{new_port()}")
        pods.append([server, env])
    pod, container, settings = pod_of(job)
    root = mount(pod, container)
    env = relocated(settings, root) | {"SECONDS_PER_STEP": "0.004"}
    env["FANFOLD_TARGET"] = ",".join(server.tcp for server, _ in pods)

    def worker(rank):
        script = root / container["command"][1][1:]
        return output("python", script, env=env | {"JOB_COMPLETION_INDEX": str(rank)}, timeout=200)

    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(worker, rank) for rank in range(job["spec"]["completions"])]
        for index, entry in enumerate(pods):
            server, settings = entry
            rounds = functools.partial(server.metric, "fanfold_rounds_total", outcome="completed")
            wait_until(lambda enough=2 + 3 * index, rounds=rounds: rounds() >= enough)
            server.kill()
            entry[0] = start_server(listen=(), metrics=None, env=settings)
    for run in runs:
        assert re.findall(r"step (\d+),", run.result()) == [str(n) for n in range(30, 601, 30)]
        assert float(re.findall(r"loss (\S+)", run.result())[-1]) < 1
        assert ": 0 steps were lost" in run.result()
    assert all("with the later steps of 1 fragment" in server.log for server, _ in pods)
    assert all(s.metric("fanfold_compressed_bytes_total", form="encoded") > 0 for s, _ in pods)
