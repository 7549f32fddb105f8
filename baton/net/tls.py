"""Certificates for both ends of a link, checked when they are read and read again when used."""

import logging
import os
import ssl
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, NoReturn

import grpc

from baton.config.settings import SettingError

log = logging.getLogger(__name__)

_MAX_FILE_BYTES = 16 * 2**20

_File = str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class Tls:
    """PEM files. With no `ca`, public authorities are trusted.

    `server_name` is looked for in a server's certificate, in place of the host that was dialled.
    """

    ca: _File = None
    cert: _File = None
    key: _File = None
    server_name: str | None = None


class _Contents(NamedTuple):
    ca: bytes | None
    cert: bytes | None
    key: bytes | None


@dataclass(frozen=True)
class _Loaded:
    contents: _Contents = field(repr=False)
    context: ssl.SSLContext


class Certificates:
    """The last good contents of the files. Each new connection looks for newer, on any thread."""

    def __init__(self, tls: Tls) -> None:
        """Raises SettingError."""
        if bool(tls.cert) != bool(tls.key):
            raise SettingError("a certificate and its key go together (--tls-cert, --tls-key)")
        self.tls = tls
        self._loaded = _load(tls, _read_all(tls))
        self._complaint = ""
        self._lock = threading.Lock()

    def refresh(self) -> _Loaded:
        """Takes on files that have changed, unless they are bad. Either is logged once."""
        with self._lock:
            try:
                if (contents := _read_all(self.tls)) != self._loaded.contents:
                    self._loaded = _load(self.tls, contents)
                    log.info("reloaded the certificates")
                self._complaint = ""
            except SettingError as error:
                if str(error) != self._complaint:
                    log.error("keeping the old certificates: %s", error)
                self._complaint = str(error)
            return self._loaded

    def for_channel(self) -> grpc.ChannelCredentials:
        ca, cert, key = self.refresh().contents
        return grpc.ssl_channel_credentials(ca, key, cert)

    def for_server(self, require_client_cert: bool) -> grpc.ServerCredentials:
        served = self._loaded

        def newer() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            last, served = served, self.refresh()
            return None if served is last else _configuration(served)

        return grpc.dynamic_ssl_server_credentials(
            _configuration(served),
            newer,  # type: ignore[arg-type]  # the stubs leave out None, which keeps the last
            require_client_cert,
        )

    def for_https(self) -> ssl.SSLContext:
        """It asks for no client certificate."""

        def use_newest(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            connection.context = self.refresh().context

        context = self._loaded.context
        context.sni_callback = use_newest  # it is called whether or not a name is sent
        return context


def _configuration(loaded: _Loaded) -> grpc.ServerCertificateConfiguration:
    ca, cert, key = loaded.contents
    assert cert and key, "a server has a certificate"
    return grpc.ssl_server_certificate_configuration([(key, cert)], ca)


def _read_all(tls: Tls) -> _Contents:
    return _Contents(_read(tls.ca, "CA"), _read(tls.cert, "certificate"), _read(tls.key, "key"))


def _read(path: _File, what: str) -> bytes | None:
    if not path:
        return None
    if "-----BEGIN" in str(path):  # so that the error below cannot quote a key
        raise SettingError(f"the TLS {what} must be the path of a file, and not its contents")
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SettingError(f"cannot read the TLS {what} {path}: {cause}") from None
    label = "PRIVATE KEY" if what == "key" else "CERTIFICATE"
    if f"{label}-----".encode() not in data:
        raise SettingError(f"the TLS {what} {path} has no {label.lower()} in PEM format")
    if data.count(b"-----BEGIN") != data.count(b"-----END"):
        raise SettingError(f"the TLS {what} {path} is cut off")
    return data.removeprefix(b"\xef\xbb\xbf")


def _load(tls: Tls, contents: _Contents) -> _Loaded:
    """gRPC takes any bytes and fails later without a word, so the ssl module checks them."""
    for what, path, data in (("CA", tls.ca, contents.ca), ("certificate", tls.cert, contents.cert)):
        try:
            if data:
                text = data.decode("ascii", errors="ignore")
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
        except ssl.SSLError:
            raise SettingError(f"the TLS {what} {path} has a damaged certificate") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if tls.cert and tls.key:
        _load_pair(context, Path(tls.cert).expanduser(), Path(tls.key).expanduser())
        if _read_all(tls) != contents:  # ssl takes only paths, and so read them for itself
            raise SettingError("the TLS files changed while they were being read")
    return _Loaded(contents, context)


def _load_pair(context: ssl.SSLContext, cert: Path, key: Path) -> None:
    def no_password() -> NoReturn:
        raise SettingError(f"the TLS key {key} has a password; give one without")

    try:
        context.load_cert_chain(cert, key, no_password)
    except OSError as error:
        reason = getattr(error, "reason", None) or "a damaged file"
        if reason.endswith(("MISMATCH", "NO_CERTIFICATE_ASSIGNED")):
            raise SettingError(f"the TLS key {key} does not belong to {cert}") from None
        cause = reason.lower().replace("_", " ")
        raise SettingError(f"cannot use the TLS key {key} with {cert}: {cause}") from None
