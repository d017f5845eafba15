"""Hosts on a switch, all in network namespaces of their own that reach nothing else.

They belong to a new user namespace, so making them needs no privilege, and they have no names, so
they go when the processes in them do.
"""

import contextlib
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

from harness.server import Server

INTERFACE = "eth0"

_IDLE = ("sh", "-c", "echo; exec cat")


class NotPermitted(Exception):
    """This machine or container does not let us make namespaces."""


@dataclasses.dataclass(frozen=True)
class Host:
    address: str

    # Put before a command, runs it on this host as the same process.
    prefix: tuple[str, ...]

    def can_connect(self, address, port):
        command = [*self.prefix, "bash", "-c", f": </dev/tcp/{address}/{port}"]
        return subprocess.run(command).returncode == 0


class HostedServer(Server):
    """A server on a host, whose metrics can be reached only from there."""

    def __init__(self, host, *flags):
        super().__init__("--insecure", *flags, listen=[f"{host.address}:0"], prefix=host.prefix)
        self._host = host

    def scrape(self):
        get = (
            "import http.client, sys; c = http.client.HTTPConnection(sys.argv[1]);"
            "c.request('GET', '/metrics'); print(c.getresponse().read().decode())"
        )
        command = [*self._host.prefix, sys.executable, "-c", get, self.metrics_address]
        return subprocess.check_output(command, text=True)


def _entering(pid):
    return ("nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials")


def _run(prefix, *commands):
    script = "; ".join(["PATH=$PATH:/usr/sbin:/sbin", *commands])
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


def _script(name):
    return sys.executable, "-P", Path(__file__).with_name(f"{name}.py")


def _limit(device, megabits):
    # The bucket holds one 64 KiB offloaded packet, and so lends a round next to nothing.
    shape = f"tbf rate {megabits}mbit burst 96kb latency 100ms"
    return [f"tc qdisc add dev {device} root {shape}"] if megabits else []


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._hosts = 0
        self._switch = _entering(
            self._hold("unshare", "--user", "--map-root-user", "--net", *_IDLE)
        )
        _run(self._switch, "ip link add name switch up type bridge")

    def _hold(self, *command):
        """The pid of a process that prints a line once it is ready, and ends with its input."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        holder = subprocess.Popen(command, text=True, **pipes)
        if not holder.stdout.readline():
            raise NotPermitted(holder.communicate()[1].strip())
        return self.enter_context(holder).pid

    def add_host(self, megabits=None, round_trip_ms=0):
        """Its link to the switch carries `megabits` a second each way, if that is given."""
        self._hosts += 1
        pid, port = self._hold(*self._switch, "unshare", "--net", *_IDLE), f"port{self._hosts}"
        host = Host(f"192.0.2.{self._hosts}", _entering(pid))
        if round_trip_ms:
            seconds = str(round_trip_ms / 2e3)
            self._hold(*self._switch, *_script("delay_line"), port, INTERFACE, seconds)
        else:
            _run(self._switch, f"ip link add name {port} type veth peer name {INTERFACE}")
        _run(
            self._switch,
            f"ip link set dev {INTERFACE} netns {pid}",
            f"ip link set dev {port} master switch up",
            *_limit(port, megabits),
        )
        _run(
            host.prefix,
            f"ip address add {host.address}/24 dev {INTERFACE}",
            f"ip link set dev {INTERFACE} up",
            "ip link set dev lo up",
            *_limit(INTERFACE, megabits),
        )
        return host

    def add_server(self, *flags, **link):
        """A server on a new host, whose link is as `add_host` makes it."""
        server = HostedServer(self.add_host(**link), *flags)
        self.callback(server.kill)
        return server

    def probe(self, host, seconds):
        """The "round_trip_ms" and "megabits" of bare TCP between the host and the switch."""
        echo = self.add_host()
        self._hold(*echo.prefix, *_script("link_probe"), "serve", echo.address)
        command = [*host.prefix, *_script("link_probe"), "measure", echo.address, str(seconds)]
        return json.loads(subprocess.check_output(command))
