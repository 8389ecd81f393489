"""The chat page. It holds no secret, so it needs no key, and it uses the same routes as any other client."""

from importlib.resources import files

from fastapi import Request, Response

FILES = {"/": "index.html"} | {
    f"/page/{name}": name for name in ("style.css", "chat.js", "client.js", "markdown.js", "storage.js", "view.js")
}

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


async def endpoint(request: Request) -> Response:
    name = FILES[request.scope["path"]]
    return Response(files(__name__).joinpath(name).read_bytes(), 200, _HEADERS, _TYPES[name.rpartition(".")[2]])
