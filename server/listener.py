"""The listening socket and its TLS context. Both are made before the model loads."""

import errno
import ipaddress
import resource
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from cpuinfer.errors import CpuinferError
from cpuinfer.server.config import ServerConfig

BACKLOG = 2048


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    tls: ssl.SSLContext | None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        scheme = "https" if self.tls else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    @property
    def on_loopback(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    def exposure(self) -> str | None:
        """The warning for a server without a key, if other machines may reach it."""
        if self.on_loopback:
            return None
        return f"Warning: there is no --api-key, so anyone who can reach {self.url} can use it."


def listen(config: ServerConfig) -> Listener:
    """Take the port. Clients that connect before the server is ready wait in the backlog."""
    tls = _tls_context(config)
    with suppress(OSError, ValueError):  # The usual 1024 files would run out before the queue.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    try:
        found = socket.getaddrinfo(
            config.host or None, config.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, kind, protocol, _, address = min(found, key=lambda row: row[0] != socket.AF_INET)
        # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
        listening = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise CpuinferError(f"cannot listen on --host {config.host!r}: {error}") from None
    try:
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listening.bind(address)
        listening.listen(BACKLOG)
    except OSError as error:
        listening.close()
        cause = error.strerror
        if error.errno == errno.EADDRINUSE:
            cause = "the port is already in use; choose another with --port"
        raise CpuinferError(f"cannot listen on {config.host}:{config.port}: {cause}") from None
    return Listener(listening, tls)


def _tls_context(config: ServerConfig) -> ssl.SSLContext | None:
    if not config.ssl_certfile:
        return None

    def encrypted() -> NoReturn:  # Without this OpenSSL would wait for a password on the terminal.
        raise CpuinferError("the TLS key is encrypted; decrypt it with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode[f"CERT_{config.ssl_cert_reqs.upper()}"]
    try:
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, encrypted)
    except OSError as error:
        files = " and ".join(filter(None, (config.ssl_certfile, config.ssl_keyfile)))
        raise CpuinferError(
            f"cannot read a TLS certificate and key from {files}: {error}"
        ) from None
    if config.ssl_ca_certs:
        try:
            context.load_verify_locations(config.ssl_ca_certs)
        except OSError as error:
            raise CpuinferError(
                f"cannot read --ssl-ca-certs {config.ssl_ca_certs}: {error}"
            ) from None
    return context
