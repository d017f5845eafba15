"""Certificates made by openssl."""

import subprocess
from pathlib import Path
from typing import NamedTuple


class Identity(NamedTuple):
    cert: Path
    key: Path


def _make(folder, name, *options):
    made = Identity(folder / f"{name}.crt", folder / f"{name}.key")
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-days", "2", "-subj", f"/CN={name}", "-out", made.cert]
    subprocess.run([*command, "-keyout", made.key, *options], check=True, capture_output=True)
    return made


class Authority:
    """A certificate authority that keeps its files in `folder`. Peers trust `cert`."""

    def __init__(self, folder, name):
        self._folder = folder
        self.cert, self._key = _make(folder, name)

    def issue(self, name, hosts="DNS:localhost,IP:127.0.0.1"):
        options = ["-CA", self.cert, "-CAkey", self._key, "-addext", f"subjectAltName={hosts}"]
        return _make(self._folder, name, *options, "-addext", "basicConstraints=critical,CA:FALSE")
