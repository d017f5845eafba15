"""Every query of the dashboard and the alerts, in a real Prometheus that scrapes a busy server."""

import contextlib
import json
import math
import re
import subprocess
import urllib.parse
import urllib.request

import numpy as np
import pytest
import yaml

import fanfold
from deploy.stack import DEPLOY, alert_rules
from harness.checks import Code, invalid, refused
from harness.commands import output
from harness.raw_lanes import Lane
from harness.rounds import MIB, begin, together
from harness.server import BIN_DIR, PATIENCE, Server, reserved_port, wait_until

DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/fanfold.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
(SERVERS,) = (v for v in DASHBOARD["templating"]["list"] if v["name"] == "instance")


class Prometheus(contextlib.ExitStack):
    """Runs the stack's configuration, with one server for its targets and quicker scrapes."""

    def __init__(self, folder, target):
        super().__init__()
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"evaluation_interval": "500ms", "scrape_interval": "500ms"}
        config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
        config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
        (folder / "config.yml").write_text(yaml.safe_dump(config))
        self._address = f"127.0.0.1:{self.enter_context(reserved_port())}"
        flags = ["--config.file=config.yml", "--storage.tsdb.path=data"]
        flags += [f"--web.listen-address={self._address}", "--log.level=warn"]
        self.target, self.time = target, ""
        self.callback(self.enter_context(subprocess.Popen(["prometheus", *flags], cwd=folder)).kill)

    def get(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, timeout=PATIENCE) as response:
            return json.load(response)["data"]

    def query(self, expression):
        return self.get("query", query=expression, time=self.time)["result"]

    def await_scrapes(self, count):
        def scrapes():
            with contextlib.suppress(OSError):  # It is still starting.
                return sum(int(s["value"][1]) for s in self.query("sum_over_time(up[1h])"))
            return 0

        goal = scrapes() + count
        wait_until(lambda: scrapes() >= goal)

    def show(self, title, instance=SERVERS["allValue"]):
        """A panel's values by their legends, with the variables filled in as Grafana would."""
        shown = {}
        for target in PANELS[title]["targets"]:
            text = target["expr"].replace("$instance", instance).replace("$__rate_interval", "10m")
            for series in self.query(text):
                legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
                assert legend.format(**series["metric"]) not in shown
                shown[legend.format(**series["metric"])] = float(series["value"][1])
        return shown


def work(server, workers, job_name):
    """Something for each panel, and at the end a job of two with a round that waits."""
    client = workers[0]
    flags = f"--target={server.unix}", "--workload=medium", "--concurrency=8", "--warmup=0s"
    output(BIN_DIR / "fanfold-load", *flags, "--duration=100ms")
    client.put("w", np.zeros(3 * MIB, "u1"))
    client.checkpoint()
    with invalid():
        client.run("no_such_op", 1)
    with refused(Code.RESOURCE_EXHAUSTED):
        client.run("fill", 1.0, shape=[1 << 30], dtype="float32")
    elastic = {"world_size": 2, "min_workers": 1, "straggler_wait": 0.05}
    jobs = [worker.join(f"{job_name} elastic", **elastic) for worker in workers]
    jobs[0].all_reduce(np.ones(1), key=0)
    together(jobs, lambda job: job.leave())
    with client.join(f"{job_name} large", world_size=1, min_workers=1) as job:
        job.all_reduce(np.ones(130 * MIB, "u1"), key=0)  # There is no room for it and its result.
    with client.join(f"{job_name} durable", world_size=1, min_workers=1, durable=True) as job:
        job.init(np.zeros(4096, "f4"))
        with invalid():
            job.step(np.full(4096, np.nan, "f4"), key=0, update=fanfold.SGD())
        job.step(np.ones(4096, "f4"), key=0, update=fanfold.SGD(), compress="int8")
    client.abort(f"{job_name} durable", remove_weights=True)
    with Lane(server.tcp, bytes(16)) as lane:
        assert not lane.is_admitted()
    jobs = [worker.join(job_name, rank=rank, world_size=2) for rank, worker in enumerate(workers)]
    together(jobs, lambda job: job.all_reduce(np.ones(MIB)))
    begin(jobs[0].barrier)
    wait_until(lambda: server.metric("fanfold_open_rounds") == 1)
    return jobs


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, new_unix_target):
    folder = tmp_path_factory.mktemp("monitored")
    flags = "--device=cpu", "--memory-limit=256MiB", f"--state-dir={folder}"
    with contextlib.ExitStack() as stack:
        server = Server(*flags, listen=["127.0.0.1:0", new_unix_target()])
        stack.callback(server.kill)
        prometheus = stack.enter_context(Prometheus(folder, server.metrics_address))
        workers = [stack.enter_context(fanfold.connect(server.tcp)) for _ in range(2)]
        # A rate needs two samples of a series, and the first failure only starts its series.
        first = work(server, workers, "first")
        prometheus.await_scrapes(2)
        first[1].leave()
        second = work(server, workers, "second")
        prometheus.await_scrapes(2)
        prometheus.time = prometheus.get("query", query="time()")["result"][0]
        yield prometheus
        second[1].barrier()


@pytest.mark.parametrize("title", PANELS)
def test_each_query_of_a_panel_shows_the_work(prometheus, title):
    shown = prometheus.show(title)
    for target in PANELS[title]["targets"]:
        legend = re.sub(r"\{\{\w+\}\}", r"\\S+", target["legendFormat"])
        values = [v for k, v in shown.items() if re.fullmatch(legend, k) and math.isfinite(v)]
        assert values and (max(values) > 0 or title == "Queue depth"), (legend, shown)
    assert prometheus.show(title, instance=prometheus.target).keys() == shown.keys()
    assert prometheus.show(title, instance="another:9464") == {}


def test_the_panels_show_the_right_values(prometheus):
    show, instance = prometheus.show, prometheus.target
    assert show("Resident tensors") == {instance: 3 * MIB}
    assert show("Memory")[f"{instance} cpu limit"] == 256 * MIB
    assert show("Jobs and workers") == {"jobs": 1, "workers": 2, "open rounds": 1}
    assert show("Lanes")["open"] >= 2
    assert 3.5 < show("Compression")["plain"] / show("Compression")["encoded"] < 4
    assert show("Durable steps")["failed"] == 0
    totals = {
        "fanfold_spilled_bytes_total": 2 * 130 * MIB,
        "fanfold_refused_contributions_total": 2,
    }
    for name, total in totals.items():
        assert float(prometheus.query(name)[0]["value"][1]) == total
    assert min(show("Traffic")[path] for path in ("lane_in", "lane_out")) > 0
    assert show("Failures").keys() == {
        "INVALID_ARGUMENT",
        "RESOURCE_EXHAUSTED",
        "refused: memory",
        "refused: ticket",
    }
    assert 1 <= show("Batch size")["mean"] <= 8
    assert show("Round rate")["aborted"] > 0


def test_the_list_of_servers(prometheus):
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", SERVERS["query"]).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": metric}) == [prometheus.target]


def test_the_alerts_read_series_that_exist(prometheus):
    (group,) = prometheus.get("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(alert_rules())
    for rule in alert_rules():
        for selector in re.findall(r"\b(?:fanfold_\w+|up)(?:\{.*?\})?", rule["expr"]):
            # No request is known that causes an internal error.
            assert prometheus.query(selector.replace("INTERNAL", "INVALID_ARGUMENT")), selector
