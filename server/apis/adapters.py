"""vLLM's routes that load and unload adapters while serving."""

from pathlib import Path
from typing import ClassVar

from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from cpuinfer.errors import CpuinferError, ErrorKind, RequestError
from cpuinfer.loading.adapters import load_adapter
from cpuinfer.server import limits
from cpuinfer.server.apis.body import RequestBody, option
from cpuinfer.server.apis.context import Context
from cpuinfer.server.apis.openai import OPENAI
from cpuinfer.server.apis.route import Route
from cpuinfer.server.config import ServerConfig


def routes() -> list[Route]:
    return [
        Route("POST", "/v1/load_lora_adapter", load, OPENAI, LoadBody, media_type="text/plain"),
        Route("POST", "/v1/unload_lora_adapter", unload, OPENAI, NameBody, media_type="text/plain"),
    ]


class NameBody(RequestBody):
    GENERATES: ClassVar[bool] = False

    lora_name: str = Field(min_length=1, max_length=limits.NAME_CHARACTERS)


class LoadBody(NameBody):
    lora_path: str = Field(min_length=1, description="A folder or a GGUF file, within --lora-dir.")
    load_inplace: bool | None = option("Replace the adapter of this name.")

    @property
    def is_slow(self) -> bool:
        return True


def load(context: Context, body: LoadBody) -> Response:
    """Serve an adapter under a name. Requests that are running keep the one that they have."""
    name, path = body.lora_name, _within(_folder(context), body.lora_path)
    adapters, base = context.models.adapters, context.model
    if name in context.served() and not (name in adapters and body.load_inplace):
        cure = "set load_inplace to replace it" if name in adapters else "choose another"
        raise RequestError(f"The name `{name}` is taken; {cure}.", "lora_name")
    try:
        adapter = load_adapter(str(path), base.checkpoint, base.config, quiet=True)
    except CpuinferError as error:
        raise RequestError(str(error), "lora_path") from None
    adapters[name] = base.with_adapter(adapter._replace(source=body.lora_path))
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


def unload(context: Context, body: NameBody) -> Response:
    """Stop serving an adapter. Requests that are running finish on it."""
    _folder(context)
    if context.models.adapters.pop(body.lora_name, None) is None:
        message = f"There is no adapter `{body.lora_name}`."
        raise RequestError(message, "lora_name", ErrorKind.NOT_FOUND)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def _folder(context: Context) -> Path:
    if not (isinstance(context.config, ServerConfig) and context.config.lora_dir):
        message = "Adapters cannot change while this server runs; start it with --lora-dir FOLDER."
        raise RequestError(message, kind=ErrorKind.FORBIDDEN)
    return Path(context.config.lora_dir).expanduser().resolve()


def _within(folder: Path, given: str) -> Path:
    """Resolve a path. The error does not tell whether one outside the folder exists."""
    try:
        path = (folder / given).resolve(strict=True)
    except (OSError, ValueError, RuntimeError):
        path = None
    if path is None or not path.is_relative_to(folder):
        raise RequestError("lora_path names nothing within --lora-dir.", "lora_path")
    return path
