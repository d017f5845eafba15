"""Hosts on a switch, all in network namespaces of their own that reach nothing else.

They belong to a new user namespace, so making them needs no privilege, and they have no names, so
they go when the processes in them do.
"""

import contextlib
import dataclasses
import subprocess

INTERFACE = "eth0"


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


def _entering(pid):
    return ("nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials")


def _run(prefix, *commands):
    script = "; ".join(["PATH=$PATH:/usr/sbin:/sbin", *commands])
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


class Network(contextlib.ExitStack):
    """With `megabits`, each host's link carries that many a second in each direction."""

    def __init__(self, megabits=None):
        super().__init__()
        self._megabits = megabits
        self._hosts = 0
        self._switch = _entering(self._hold("unshare", "--user", "--map-root-user", "--net"))
        _run(self._switch, "ip link add name switch up type bridge")

    def _hold(self, *unshare):
        """The pid of a process that keeps a new namespace until its input closes."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        holder = subprocess.Popen([*unshare, "sh", "-c", "echo; exec cat"], text=True, **pipes)
        if not holder.stdout.readline():
            raise NotPermitted(holder.communicate()[1].strip())
        return self.enter_context(holder).pid

    def add_host(self):
        self._hosts += 1
        pid, port = self._hold(*self._switch, "unshare", "--net"), f"port{self._hosts}"
        host = Host(f"192.0.2.{self._hosts}", _entering(pid))
        _run(
            self._switch,
            f"ip link add name {port} type veth peer name {INTERFACE} netns {pid}",
            f"ip link set dev {port} master switch up",
            *self._limit(port),
        )
        _run(
            host.prefix,
            f"ip address add {host.address}/24 dev {INTERFACE}",
            f"ip link set dev {INTERFACE} up",
            "ip link set dev lo up",
            *self._limit(INTERFACE),
        )
        return host

    def _limit(self, device):
        # The bucket holds one 64 KiB offloaded packet, and so lends a round next to nothing.
        shape = f"tbf rate {self._megabits}mbit burst 96kb latency 100ms"
        return [f"tc qdisc add dev {device} root {shape}"] if self._megabits else []
