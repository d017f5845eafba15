"""The files under deploy/ as their own tools read them, and their containers as local processes."""

import functools
import json
import re
import shlex

import yaml

from harness.commands import output
from harness.server import BIN_DIR, ROOT

DEPLOY = ROOT / "deploy"


@functools.cache
def compose(*profiles):
    flags = [f"--profile={profile}" for profile in profiles]
    command = ["docker-compose", "--file", DEPLOY / "compose.yaml", *flags]
    return json.loads(output(*command, "config", "--format=json"))


@functools.cache
def manifests():
    folders = DEPLOY / "kubernetes", DEPLOY / "kubernetes/example"
    return [m for path in folders for m in yaml.safe_load_all(output("kustomize", "build", path))]


def image_settings():
    """The FANFOLD_* variables of the CPU image."""
    stage = (ROOT / "Dockerfile").read_text().split(" AS server\n")[1].split("\nFROM ")[0]
    words = shlex.split(re.search(r"^ENV (.*)", stage.replace("\\\n", ""), re.MULTILINE)[1])
    return dict(word.split("=", 1) for word in words if word.startswith("FANFOLD_"))


def unknown_settings(settings):
    """The server ignores a misspelled variable in silence."""
    known = set(re.findall(r"FANFOLD_\w+", output(BIN_DIR / "fanfold-server", "--help")))
    return set(settings) - known - {"FANFOLD_TARGET"}


def relocated(settings, root):
    """A container's settings with its files under `root`, and its ports on loopback."""
    return {
        name: re.sub(r"(^|unix:)/", rf"\1{root}/", re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", value))
        for name, value in settings.items()
    }


def seconds(duration):
    parts = re.findall(r"(\d+)([a-z]+)", duration)
    return sum(int(count) * {"s": 1, "m": 60}[unit] for count, unit in parts)


def alert_rules():
    (group,) = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    return group["rules"]
