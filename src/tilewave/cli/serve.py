"""`tilewave serve`."""

import asyncio
import ipaddress
import json
import os
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tilewave.cli import flags, interrupts
from tilewave.cli.output import note
from tilewave.errors import InvalidValueError, UnsupportedError

_PARALLEL = 64


def command(
    model: flags.ModelFlags,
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
    parallel: Annotated[
        int, Option("-np", "--parallel", min=-1, max=256, help="Sequences that run at once.")
    ] = _PARALLEL,
    queue: Annotated[int, Option("--queue", min=0, help="Further requests that may wait.")] = 256,
    cache_tokens: Annotated[int | None, Option("--cache-tokens", min=1, help="A fixed size for the KV cache.")] = None,
    cache_dir: Annotated[Path | None, Option("--cache-dir", help="Keep the prefix cache in this folder too.")] = None,
    cache_dir_size: Annotated[str | None, Option("--cache-dir-size", help="Its limit there; 32G.")] = None,
    most_models: Annotated[int, Option("--models-max", min=0, help="Models in memory at once; 0 for any number.")] = 4,
    no_page: Annotated[bool, Option("--no-webui", "--no-ui", help="Serve no chat page.")] = False,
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
    """Serve a model, or all on this machine, through OpenAI's and Anthropic's APIs and a chat page."""
    keys = api_keys or [key for key in [os.environ.get("TILEWAVE_API_KEY")] if key]
    if not all(keys):
        raise InvalidValueError("--api-key is empty")
    of_one = {
        "-a": alias,
        "-md": loading.draft_model,
        "--mmproj": loading.mmproj,
        "--chat-template-file": template_file,
    }
    if model.name is None and (given := [flag for flag, value in of_one.items() if value]):
        raise InvalidValueError(f"{given[0]} is for one model; name that model too")
    variables, template = _json_object(template_args), template_file and _template(template_file)
    with _bound(host, port) as listener, ExitStack() as starting:
        starting.enter_context(interrupts.ending_at_once())
        sequences = _PARALLEL if parallel < 1 else parallel
        options = loading.load_options(
            sequences=sequences, cache_tokens=cache_tokens, cache_dir=cache_dir, cache_dir_size=cache_dir_size
        )
        try:
            from tilewave.server import guard, process, served, switching
        except ModuleNotFoundError as error:
            raise UnsupportedError(f"the server needs {error.name}: pip install 'tilewave[serve]'") from None

        address, port = listener.getsockname()[:2]
        allowed = [origin.rstrip("/") for origin in origins or []]
        access = guard.Access(keys, allowed, ipaddress.ip_address(address).is_loopback, not no_page)
        if not access.loopback and not keys:
            note(f"Warning: anyone who can reach {address} can use this server. Give an --api-key.")
        defaults = served.Defaults(sampling.given(), variables, thinking_budget)
        models: served.Models
        if (name := model.name) is None:
            models = switching.LocalModels(model.folder, options, defaults, most_models or sys.maxsize)
            name = f"the models on this machine ({len(asyncio.run(models.names()))})"
        else:
            loaded = model.load(options)
            name = alias or (Path(name).resolve().name if Path(name).exists() else name)
            one = served.Served(name, loaded, defaults)
            if template:
                one.jobs.tokenizer.of_transformers.chat_template = template
            note(one.summary)
            models = served.OneModel(one)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        line = f"Serving {name} at {url}/v1" + ("" if no_page else f", with a chat page at {url}/")
        starting.close()
        process.serve(models, sequences + queue, access, listener, lambda: note(line))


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
