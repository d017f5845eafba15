"""The Prometheus configuration and its rules, by promtool."""

from pathlib import Path

import yaml

from deploy.stack import DEPLOY, alert_rules
from harness.commands import output

CASES = Path(__file__).with_name("alerts_test.yml")


def test_the_configuration_is_valid():
    assert "1 rule files" in output(
        "promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml"
    )


def test_each_alert_fires_on_its_trouble_alone():
    output("promtool", "test", "rules", CASES)
    groups = yaml.safe_load(CASES.read_text())["tests"]
    fired = {c["alertname"] for g in groups for c in g["alert_rule_test"] if "exp_alerts" in c}
    assert fired == {rule["alert"] for rule in alert_rules()}
