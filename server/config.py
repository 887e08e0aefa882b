"""The server's settings, on top of the engine's."""

import json
import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from cpuinfer.config import EngineConfig
from cpuinfer.errors import CpuinferError
from cpuinfer.settings import setting

# A deployment that was guarded under vLLM must not start unguarded here.
KEY_VARIABLES = ("CPUINFER_API_KEY", "VLLM_API_KEY")


@dataclass(frozen=True)
class ApiConfig(EngineConfig):
    """The settings that the APIs need, with or without HTTP."""

    served_model_name: tuple[str, ...] = setting(
        (), "Names that requests may give as the model; replies use the first. Default: --model."
    )

    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)


@dataclass(frozen=True, repr=False)  # The inherited repr leaves the keys out.
class ServerConfig(ApiConfig):
    """The settings of `cpuinfer serve`."""

    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(
        8000, "The port to listen on; 0 takes a free one.", minimum=0, maximum=65535
    )
    root_path: str = setting("", "The path under which a proxy offers the server, such as /llm.")
    api_key: tuple[str, ...] = setting(
        (),
        "Keys, one of which every route but /health and the page requires as a bearer token. "
        "Each has its own prefix cache and stored responses. "
        "Default: $CPUINFER_API_KEY, or else $VLLM_API_KEY.",
    )
    allowed_hosts: tuple[str, ...] = setting(
        (),
        "Names that requests may give as Host, beside localhost and IP addresses; * is any. "
        "Default: none on loopback without a key or TLS, and otherwise any.",
    )
    allowed_origins: tuple[str, ...] = setting(
        (), "Web origins whose pages may call the server, as words or a JSON list; * is any."
    )
    ssl_certfile: str | None = setting(None, "A PEM certificate chain; turns HTTPS on.")
    ssl_keyfile: str | None = setting(
        None, "The certificate's unencrypted key, if it is not in the same file."
    )
    ssl_ca_certs: str | None = setting(None, "The PEM authorities that sign client certificates.")
    ssl_cert_reqs: str = setting(
        "none",
        "Whether clients must show a certificate. 0, 1 and 2 mean the same.",
        choices=("none", "optional", "required"),
        aliases={"0": "none", "1": "optional", "2": "required"},
    )
    max_body_bytes: int = setting(16 * 2**20, "The largest request body.", minimum=1)
    max_queued_seqs: int = setting(
        4096, "Answer 429 while this many sequences wait beyond --max-num-seqs.", minimum=0
    )
    client_timeout: float = setting(
        30.0, "Seconds that a client gets to send a request, and one more for each 64 KiB.", above=0
    )
    shutdown_timeout: float = setting(
        30.0, "Seconds that accepted requests get to finish after SIGTERM or Ctrl-C.", minimum=0.0
    )
    lora_dir: str | None = setting(
        None, "The folder from which /v1/load_lora_adapter may read. Default: that route is off."
    )
    disable_log_stats: bool = setting(False, "Do not log throughput every 5 s while busy.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(key.strip() for key in self.api_key):
            raise CpuinferError("--api-key is empty; give a key, or leave the flag out")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs):
            raise CpuinferError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile")
        if self.ssl_cert_reqs != "none" and not self.ssl_ca_certs:
            raise CpuinferError("--ssl-cert-reqs needs --ssl-ca-certs")
        if self.lora_dir:
            if not os.path.isdir(os.path.expanduser(self.lora_dir)):
                raise CpuinferError(f"--lora-dir: there is no folder {self.lora_dir!r}")
            object.__setattr__(self, "enable_lora", True)
        origins = tuple(origin for word in self.allowed_origins for origin in _origins(word))
        object.__setattr__(self, "allowed_origins", origins)
        hosts = tuple(host for word in self.allowed_hosts for host in _hosts(word))
        object.__setattr__(self, "allowed_hosts", hosts)
        object.__setattr__(self, "root_path", f"/{self.root_path.strip('/')}".rstrip("/"))

    def keys(self) -> tuple[str, ...]:
        """The API keys from the flag, or else from the first variable that is not blank."""
        inherited = [key for name in KEY_VARIABLES if (key := os.environ.get(name, "").strip())]
        return tuple(key.strip() for key in self.api_key or inherited[:1])


def host_name(address: str) -> str:
    """The name in a Host header or a URL, in lower case and without a port; empty if malformed."""
    try:
        name = urlsplit(address if "://" in address else f"//{address}").hostname
    except ValueError:
        return ""
    return (name or "").removesuffix(".")


def _listed(flag: str, word: str) -> list[str]:
    """The entries in one word of a flag, which may be a JSON list or have commas."""
    try:
        listed = json.loads(word) if word.lstrip().startswith("[") else word.split(",")
        return [entry.strip() for entry in listed]
    except (ValueError, AttributeError):
        raise CpuinferError(f"{flag}: {word!r} is not a JSON list of strings") from None


def _hosts(word: str) -> list[str]:
    names = [host_name(entry) for entry in _listed("--allowed-hosts", word)]
    if not all(re.fullmatch(r"\*|[a-z0-9_.-]+", name) for name in names):
        raise CpuinferError(f"--allowed-hosts: {word!r} is not a name such as llm.example.com")
    return names


def _origins(word: str) -> list[str]:
    """The origins in one word of the flag, spelled as browsers send them."""
    origins = [entry.rstrip("/").lower() for entry in _listed("--allowed-origins", word)]
    for origin in origins:
        if origin not in ("*", "null") and "://" not in origin:
            raise CpuinferError(
                f"--allowed-origins: {origin!r} is not an origin such as http://localhost:3000"
            )
    return origins
