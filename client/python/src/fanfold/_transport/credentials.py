"""A bearer token and TLS settings, checked before anything is sent."""

import codecs
import os
import re
import ssl
import threading
from importlib import resources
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
        self.server_name = server_name
        self._context: ssl.SSLContext | None = None
        self._context_lock = threading.Lock()
        self._has_roots = ca is not None
        if (cert is None) != (key is None):
            raise invalid("tls_cert and tls_key go together; give both or neither")
        if server_name is not None:
            if not check_text(server_name, "tls_server_name"):
                raise invalid("tls_server_name is empty")
            self.tls_options.append(("grpc.ssl_target_name_override", server_name))
        if ca is not None or cert is not None or server_name is not None:
            context = self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            roots = None if ca is None else _read_roots(ca, context)
            identity = () if cert is None or key is None else _read_identity(cert, key, context)
            self.tls = grpc.ssl_channel_credentials(roots, *identity)

    def lane_context(self) -> ssl.SSLContext:
        """The same TLS settings, for lanes. The first call may load the default authorities."""
        with self._context_lock:
            self._context = self._context or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if not self._has_roots:
                _load_default_roots(self._context)
                self._has_roots = True
            return self._context


def credentials_from_environment() -> Credentials:
    """The credentials in the variables that the command-line tools also read."""
    token = None
    if path := os.environ.get("FANFOLD_TOKEN_FILE"):
        lines = _read("FANFOLD_TOKEN_FILE", path).decode("utf-8-sig", "replace").splitlines()
        # A word that starts with # and is alone on its line is a token, and not a comment.
        token = next((x for x in lines if not re.fullmatch(r"#?|#\S*\s.*", x.strip())), None)
        if token is None:
            raise invalid(f"FANFOLD_TOKEN_FILE: {path} holds no token")
        # The file may be the server's, whose lines give each token's scope too.
        token = re.sub(r"(\s+(namespace|role)=\S*)+\s*$", "", token)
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
# first given to the standard library, in the context that lanes use.


def _read_roots(path: File, context: ssl.SSLContext) -> bytes:
    roots = _read("tls_ca", path)
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise invalid(f"tls_ca: {path} holds no certificate in PEM form") from None
    return roots


def _read_identity(cert: File, key: File, context: ssl.SSLContext) -> tuple[bytes, bytes]:
    def refuse_password() -> NoReturn:
        raise invalid(f"tls_key: {key} is encrypted; give a key that needs no password")

    identity = _read("tls_key", key), _read("tls_cert", cert)
    try:
        context.load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError:
        raise invalid(
            f"tls_cert {cert} and tls_key {key} are not a certificate and its key, in PEM form"
        ) from None
    return identity


def _load_default_roots(context: ssl.SSLContext) -> None:
    """Trusts the authorities that gRPC does: those of the first of its files that exists."""
    bundled = resources.files("grpc").joinpath("_cython/_credentials/roots.pem")
    for path in (os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", ""), str(bundled)):
        if os.path.isfile(path):
            context.load_verify_locations(path)
            return
    context.load_default_certs()
