"""`tilewave serve`."""

import ipaddress
import socket
from pathlib import Path
from typing import Annotated

from typer import Option

from tilewave.cli import driver, flags
from tilewave.cli.output import note
from tilewave.errors import InvalidValueError, UnsupportedError

_DEFAULT = "For requests that give none."


def command(
    model: flags.Source,
    host: Annotated[str, Option("--host")] = "127.0.0.1",
    port: Annotated[int, Option("--port", min=0, max=65535, help="0 takes a free one.")] = 8080,
    api_key: Annotated[str | None, Option("--api-key", envvar="TILEWAVE_API_KEY", help="Clients must send it.")] = None,
    origins: Annotated[
        list[str] | None, Option("--allow-origin", help="Let web pages from this origin use it; * for any.")
    ] = None,
    alias: Annotated[str | None, Option("-a", "--alias", help="The model's name for clients.")] = None,
    parallel: Annotated[int, Option("-np", "--parallel", min=1, max=256, help="Sequences that run at once.")] = 64,
    queue: Annotated[int, Option("--queue", min=0, help="Further requests that may wait.")] = 256,
    temperature: Annotated[float | None, Option("--temp", "--temperature", min=0, help=_DEFAULT)] = None,
    top_k: Annotated[int | None, Option("--top-k", min=0, help=_DEFAULT)] = None,
    top_p: Annotated[float | None, Option("--top-p", min=0, max=1, help=_DEFAULT)] = None,
    min_p: Annotated[float | None, Option("--min-p", min=0, max=1, help=_DEFAULT)] = None,
    penalty: Annotated[float | None, Option("--repeat-penalty", help=_DEFAULT)] = None,
    context: flags.Context = 0,
    cache_tokens: Annotated[int | None, Option("--cache-tokens", min=1, help="A fixed size for the cache.")] = None,
    batch: flags.Batch = None,
    ubatch: flags.Ubatch = None,
    k_format: flags.KFormat = None,
    v_format: flags.VFormat = None,
    device: flags.Device = None,
    layers: flags.Layers = "all",
    dtype: flags.Dtype = None,
    backend: flags.Backend = None,
    threads: flags.Threads = None,
    loading: flags.Loading = flags.LoadMode.auto,
    no_mmap: flags.NoMmap = False,
    _flash: flags.Flash = flags.FlashAttention.on,
    _jinja: flags.Jinja = False,
) -> None:
    """Serve a model through OpenAI's HTTP interface."""
    if api_key == "":
        raise InvalidValueError("--api-key is empty")
    place = flags.place(device, layers)
    with _bound(host, port) as listener:
        driver.begin_starting(place)
        try:
            from tilewave.server import app, guard
        except ModuleNotFoundError as error:
            raise UnsupportedError(f"the server needs {error.name}: pip install 'tilewave[serve]'") from None
        import torch

        from tilewave.loading import load

        address, port = listener.getsockname()[:2]
        allowed = [origin.rstrip("/") for origin in origins or []]
        access = guard.Access(api_key, allowed, ipaddress.ip_address(address).is_loopback)
        if not access.loopback and api_key is None:
            note(f"Warning: anyone who can reach {address} can use this server. Give an --api-key.")
        if threads:
            torch.set_num_threads(threads)
        loaded = load(
            model,
            device=place,
            dtype=dtype,
            k_format=k_format,
            v_format=v_format,
            context=context or None,
            backend=backend,
            mmap=flags.mapped(loading, no_mmap),
            cache_tokens=cache_tokens,
            step_tokens=flags.step_tokens(batch, ubatch),
        )
        name = alias or (Path(model).resolve().name if Path(model).exists() else model)
        sampling = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": penalty,
        }
        given = {setting: value for setting, value in sampling.items() if value is not None}
        service = app.service(loaded, name, parallel, queue, **given)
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
