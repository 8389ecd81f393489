"""`tilewave serve`."""

import ipaddress
import json
import os
import socket
from pathlib import Path
from typing import Annotated, Any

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
    api_keys: Annotated[
        list[str] | None, Option("--api-key", help="Clients must send one. By default TILEWAVE_API_KEY.")
    ] = None,
    origins: Annotated[
        list[str] | None, Option("--allow-origin", help="Let web pages from this origin use it; * for any.")
    ] = None,
    alias: Annotated[str | None, Option("-a", "--alias", help="The model's name for clients.")] = None,
    parallel: Annotated[int, Option("-np", "--parallel", min=1, max=256, help="Sequences that run at once.")] = 64,
    queue: Annotated[int, Option("--queue", min=0, help="Further requests that may wait.")] = 256,
    cache_tokens: Annotated[int | None, Option("--cache-tokens", min=1, help="A fixed size for the KV cache.")] = None,
    template_file: Annotated[
        Path | None,
        Option("--chat-template-file", exists=True, dir_okay=False, help="A template in place of the model's."),
    ] = None,
    template_args: Annotated[
        str, Option("--chat-template-kwargs", help="The template's variables, as a JSON object.")
    ] = "{}",
    thinking_budget: Annotated[
        int, Option("--reasoning-budget", min=-1, help="The most tokens of thinking; -1 for no limit.")
    ] = -1,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs. Sampling flags are for requests that give none."""
    keys = api_keys or [key for key in [os.environ.get("TILEWAVE_API_KEY")] if key]
    if not all(keys):
        raise InvalidValueError("--api-key is empty")
    variables, template = _json_object(template_args), template_file and _template(template_file)
    with _bound(host, port) as listener:
        options = loading.load_options(sequences=parallel, cache_tokens=cache_tokens)
        try:
            from tilewave.server import guard, process
        except ModuleNotFoundError as error:
            raise UnsupportedError(f"the server needs {error.name}: pip install 'tilewave[serve]'") from None
        from tilewave.loading import load_with

        address, port = listener.getsockname()[:2]
        allowed = [origin.rstrip("/") for origin in origins or []]
        access = guard.Access(keys, allowed, ipaddress.ip_address(address).is_loopback)
        if not access.loopback and not keys:
            note(f"Warning: anyone who can reach {address} can use this server. Give an --api-key.")
        loaded = load_with(model, options)
        if loaded.placement:
            note(loaded.placement)
        name = alias or (Path(model).resolve().name if Path(model).exists() else model)
        service = process.service(loaded, name, parallel + queue, sampling.given(), variables, thinking_budget)
        tokenizer = service.jobs.tokenizer
        if template:
            tokenizer.of_transformers.chat_template = template
        calls = f"{tokenizer.template.family.name} tool calls" if tokenizer.has_chat_template else "no chat template"
        defaults = ", ".join(f"{name} {value:g}" for name, value in service.jobs.sampling.items())
        note(f"{loaded.context} tokens of context | {calls} | by default {defaults}")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        process.serve(service, access, listener, lambda: note(f"Serving {name} at {url}"))


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InvalidValueError(f"--chat-template-kwargs is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidValueError("--chat-template-kwargs must be a JSON object")
    return value


def _template(path: Path) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        text = path.read_text(encoding="utf-8-sig")
        _compile_jinja_template(text)
    except (UnicodeDecodeError, TemplateSyntaxError) as error:
        raise InvalidValueError(f"{path} is no Jinja template in UTF-8: {error}") from None
    if not text.strip() or "\0" in text:
        raise InvalidValueError(f"{path} is empty, or is not UTF-8")
    return text


def _bound(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port that is taken is found at once."""
    try:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        raise InvalidValueError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener
