"""The security settings that every command spells alike, and the guard on what may listen where."""

import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path

from baton.config.settings import SettingError, Settings, option
from baton.errors import StartupError
from baton.net.keys import read_key, secret_option
from baton.net.tls import Tls


@dataclass(frozen=True, kw_only=True)
class TlsSettings(Settings):
    """For anything that connects."""

    tls: bool = option(False, "Use TLS. Any other --tls flag implies it.")
    tls_ca: Path | None = option(
        None, "PEM file of the authorities to trust. By default, the public ones."
    )
    tls_cert: Path | None = option(None, "PEM file of the certificate to present, and its chain.")
    tls_key: Path | None = option(None, "PEM file of that certificate's private key.")
    tls_server_name: str | None = option(
        None, "The name to expect in the scheduler's certificate. By default, its host."
    )

    def tls_files(self) -> Tls | None:
        """None: plain text."""
        files = Tls(
            ca=self.tls_ca,
            cert=self.tls_cert,
            key=self.tls_key,
            server_name=self.tls_server_name or None,
        )
        return files if self.tls or files != Tls() else None


@dataclass(frozen=True, kw_only=True)
class ListenerSettings(TlsSettings):
    """For the scheduler and for workers, which also listen."""

    tls_require_client_cert: bool = option(
        False, "Take gRPC calls only from holders of a certificate that --tls-ca signed."
    )
    worker_key: str | None = secret_option("The key that workers present to the scheduler.")
    worker_key_file: Path | None = option(None, "A file that holds that key.")
    insecure: bool = option(False, "Allow listening beyond loopback with no credentials.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tls_require_client_cert and not self.tls_ca:
            raise SettingError("--tls-require-client-cert needs --tls-ca, to check them against")
        if self.tls_files() and not (self.tls_cert and self.tls_key):
            raise SettingError(
                "with TLS, a scheduler or worker needs --tls-cert and --tls-key for its own port"
            )

    @property
    def has_keys(self) -> bool:
        return self.worker_key is not None or self.worker_key_file is not None

    def read_worker_key(self) -> str | None:
        """Raises SettingError."""
        return read_key(self.worker_key, self.worker_key_file, "--worker-key")

    def check_exposure(self, host: str, flag: str) -> None:
        """Call it before binding to `host`, which `flag` set. Raises StartupError."""
        if self.insecure or self.has_keys or self.tls_require_client_cert:
            return
        if not is_loopback(host):
            raise StartupError(
                f"cannot listen on {host!r} with no credentials, as it is not loopback: change "
                f"{flag}, set up keys or --tls-require-client-cert, or pass --insecure"
            )


def is_loopback(host: str) -> bool:
    """Whether every address of the host is. One that cannot be resolved is not."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
