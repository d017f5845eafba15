"""A bearer token and TLS settings, checked before anything is sent."""

import codecs
import os
import re
import ssl
from pathlib import Path
from typing import Any, NoReturn

import grpc

from fanfold._errors import check_text, invalid

File = str | os.PathLike[str]

_TLS_VARIABLES = (
    "FANFOLD_TLS_CA",
    "FANFOLD_TLS_CLIENT_CERT",
    "FANFOLD_TLS_CLIENT_KEY",
    "FANFOLD_TLS_SERVER_NAME",
)


class Credentials:
    """Any TLS setting turns TLS on. No message made here quotes a token or a key."""

    def __init__(
        self,
        token: str | None,
        ca: File | None,
        cert: File | None,
        key: File | None,
        server_name: str | None,
    ) -> None:
        self.metadata = (
            () if token is None else (("authorization", f"Bearer {_clean_token(token)}"),)
        )
        self.tls: grpc.ChannelCredentials | None = None
        self.tls_options: list[Any] = []
        if (cert is None) != (key is None):
            raise invalid("tls_cert and tls_key go together; give both or neither")
        if server_name is not None:
            if not check_text(server_name, "tls_server_name"):
                raise invalid("tls_server_name is empty")
            self.tls_options.append(("grpc.ssl_target_name_override", server_name))
        if ca is not None or cert is not None or server_name is not None:
            roots = None if ca is None else _read_roots(ca)
            identity = () if cert is None or key is None else _read_identity(cert, key)
            self.tls = grpc.ssl_channel_credentials(roots, *identity)


def credentials_from_environment() -> Credentials:
    """The credentials in the variables that the command-line tools also read."""
    token = None
    if path := os.environ.get("FANFOLD_TOKEN_FILE"):
        lines = _read("FANFOLD_TOKEN_FILE", path).decode(errors="replace").splitlines()
        token = next((line for line in lines if line.strip()), None)
        if token is None:
            raise invalid(f"FANFOLD_TOKEN_FILE: {path} holds no token")
    return Credentials(token, *(os.environ.get(variable) or None for variable in _TLS_VARIABLES))


def _clean_token(token: object) -> str:
    """The token without the white space and byte-order mark that a file may put around it."""
    if not isinstance(token, str):
        raise invalid(f"token must be a str, not {type(token).__name__}")
    token = token.removeprefix("\ufeff").strip()
    if not re.fullmatch("[ -~]+", token):
        raise invalid("token must be one line of printable ASCII, and not empty")
    return token


def _read(setting: str, path: File) -> bytes:
    if not isinstance(path, str | os.PathLike) or "-----BEGIN" in str(path):
        raise invalid(f"{setting} takes the path of a PEM file, not its contents")
    try:
        return Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise invalid(f"{setting}: cannot read {path}: {error.strerror}") from None


# gRPC reports unusable files only in its log, and then fails each call with no cause. So they are
# first given to the standard library.


def _read_roots(path: File) -> bytes:
    roots = _read("tls_ca", path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise invalid(f"tls_ca: {path} holds no certificate in PEM form") from None
    return roots


def _read_identity(cert: File, key: File) -> tuple[bytes, bytes]:
    def refuse_password() -> NoReturn:
        raise invalid(f"tls_key: {key} is encrypted; give a key that needs no password")

    identity = _read("tls_key", key), _read("tls_cert", cert)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError:
        raise invalid(
            f"tls_cert {cert} and tls_key {key} are not a certificate and its key, in PEM form"
        ) from None
    return identity
