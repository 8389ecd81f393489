"""`tilewave serve`."""

import ipaddress
import socket
from pathlib import Path
from typing import Annotated

from typer import Option

from tilewave.cli import flags
from tilewave.cli.output import note
from tilewave.errors import InvalidValueError, UnsupportedError


def command(
    model: flags.Source,
    loading: flags.LoadFlags,
    sampling: flags.SamplingFlags,
    host: Annotated[str, Option("--host")] = "127.0.0.1",
    port: Annotated[int, Option("--port", min=0, max=65535, help="0 takes a free one.")] = 8080,
    api_key: Annotated[str | None, Option("--api-key", envvar="TILEWAVE_API_KEY", help="Clients must send it.")] = None,
    origins: Annotated[
        list[str] | None, Option("--allow-origin", help="Let web pages from this origin use it; * for any.")
    ] = None,
    alias: Annotated[str | None, Option("-a", "--alias", help="The model's name for clients.")] = None,
    parallel: Annotated[int, Option("-np", "--parallel", min=1, max=256, help="Sequences that run at once.")] = 64,
    queue: Annotated[int, Option("--queue", min=0, help="Further requests that may wait.")] = 256,
    cache_tokens: Annotated[int | None, Option("--cache-tokens", min=1, help="A fixed size for the KV cache.")] = None,
) -> None:
    """Serve a model through OpenAI's HTTP interface. The sampling flags are for requests that give none."""
    if api_key == "":
        raise InvalidValueError("--api-key is empty")
    with _bound(host, port) as listener:
        options = loading.load_options(sequences=parallel, cache_tokens=cache_tokens)
        try:
            from tilewave.server import app, guard
        except ModuleNotFoundError as error:
            raise UnsupportedError(f"the server needs {error.name}: pip install 'tilewave[serve]'") from None
        from tilewave.loading import load_with

        address, port = listener.getsockname()[:2]
        allowed = [origin.rstrip("/") for origin in origins or []]
        access = guard.Access(api_key, allowed, ipaddress.ip_address(address).is_loopback)
        if not access.loopback and api_key is None:
            note(f"Warning: anyone who can reach {address} can use this server. Give an --api-key.")
        loaded = load_with(model, options)
        name = alias or (Path(model).resolve().name if Path(model).exists() else model)
        service = app.service(loaded, name, parallel + queue, sampling.given())
        defaults = ", ".join(f"{name} {value:g}" for name, value in service.prompts.sampling.items())
        note(f"{loaded.context} tokens of context | {service.prompts.dialect.name} tool calls | by default {defaults}")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        app.serve(service, access, listener, lambda: note(f"Serving {name} at {url}"))


def _bound(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port that is taken is found at once."""
    try:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        raise InvalidValueError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener
