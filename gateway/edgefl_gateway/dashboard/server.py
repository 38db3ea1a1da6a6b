"""The dashboard's paths, and who may read them."""

import gzip
import hmac
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from http.cookies import Morsel, SimpleCookie
from importlib.resources import files
from pathlib import PurePath
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import msgspec

from edgefl.http_server import Handler, is_secret, parse_listen, serve_http
from edgefl_gateway.dashboard import metrics
from edgefl_gateway.dashboard.overview import render_overview
from edgefl_gateway.dashboard.status_cache import StatusCache
from edgefl_models.errors import EdgeflError

_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_VIEWS: dict[str, tuple[Callable[[dict[str, Any]], bytes], str]] = {
    "/status.json": (msgspec.json.encode, "application/json"),
    "/metrics": (metrics.render, metrics.CONTENT_TYPE),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "no-referrer",
}
_COOKIE_RULES: dict[str, Any] = {"max-age": 30 * 24 * 3600, "httponly": True, "samesite": "Lax"}
_HOW_TO_ENTER = (
    "The dashboard needs its token. Open /?token=TOKEN, or send the header "
    "`Authorization: Bearer TOKEN`. The token is in dashboard.token in the gateway's folder."
)


class _Site(NamedTuple):
    """What all connections to one dashboard share."""

    status: StatusCache
    pages: dict[str, tuple[bytes, str]]
    token: str


def _chart_width(asked: str) -> int:
    width = int(asked) if asked.isdecimal() and len(asked) < 9 else 480
    return min(max(width, 200), 2000)


class _Dashboard(Handler):
    def __init__(self, site: _Site, *connection: Any) -> None:
        self._site = site
        super().__init__(*connection)

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        asked = dict(parse_qsl(query))
        if path == "/healthz":
            self._health()
        elif path == "/" and is_secret(asked.get("token", ""), self._site.token):
            self._admit()
        elif not self._may_read():
            self._say(HTTPStatus.UNAUTHORIZED, _HOW_TO_ENTER, {"WWW-Authenticate": "Bearer"})
        elif path in self._site.pages:
            self._send(*self._site.pages[path])
        elif path in _VIEWS:
            self._view(*_VIEWS[path])
        elif path == "/overview.html":
            width = _chart_width(asked.get("width", ""))
            self._view(partial(render_overview, chart_width=width), _TYPES[".html"])
        else:
            self._say(HTTPStatus.NOT_FOUND, "Try /, /status.json, /metrics or /healthz.")

    do_HEAD = do_GET

    def do_POST(self) -> None:
        words = "The dashboard is read-only."
        self._say(HTTPStatus.METHOD_NOT_ALLOWED, words, {"Allow": "GET, HEAD"})

    do_PUT = do_PATCH = do_DELETE = do_POST

    def _cookie(self) -> Morsel[str]:
        """A browser shares cookies between a host's ports, so each gateway has its own name."""
        proof = hmac.digest(self._site.token.encode(), b"edgefl dashboard cookie", "sha256").hex()
        (cookie,) = SimpleCookie({f"edgefl-{proof[:8]}": proof[8:]}).values()
        cookie.update(_COOKIE_RULES)
        return cookie

    def _admit(self) -> None:
        """The redirect takes the token out of the address bar."""
        cookie = self._cookie()
        cookie["secure"] = self.headers.get("X-Forwarded-Proto") == "https"
        headers = {"Location": "./", "Set-Cookie": cookie.OutputString()}
        self._say(HTTPStatus.SEE_OTHER, "Go to /.", headers)

    def _may_read(self) -> bool:
        if self.bears(self._site.token):
            return True
        # Not read by SimpleCookie, which drops every cookie if another program's is malformed.
        ours = self._cookie().OutputString(attrs=())
        return any(is_secret(one, ours) for one in self.headers.get("Cookie", "").split(";"))

    def _health(self) -> None:
        """Anyone may ask, so the words are fixed: an error's own would name hosts and files."""
        try:
            status = self._site.status.get()
            cause = "The gateway has a problem." if status["problem"] else ""
            if cause and not status["broker_connected"]:
                cause = "The broker is unreachable."
        except EdgeflError:
            cause = "The status cannot be read."
        self._say(HTTPStatus.SERVICE_UNAVAILABLE if cause else HTTPStatus.OK, cause or "ok")

    def _view(self, render: Callable[[dict[str, Any]], bytes], content_type: str) -> None:
        try:
            status = self._site.status.get()
        except EdgeflError as error:
            self._say(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        else:
            self._send(render(status), content_type)

    def _send(self, body: bytes, content_type: str) -> None:
        headers = _HEADERS
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body, headers = gzip.compress(body, 3), headers | {"Content-Encoding": "gzip"}
        self.reply(HTTPStatus.OK, body, content_type, headers)

    def _say(self, status: int, words: str, headers: dict[str, str] | None = None) -> None:
        body = f"{words}\n".encode(errors="replace")
        self.reply(status, body, "text/plain; charset=utf-8", _HEADERS | (headers or {}))


def _pages() -> dict[str, tuple[bytes, str]]:
    pages = {
        f"/{file.name}": (file.read_bytes(), content_type)
        for file in files("edgefl_gateway.dashboard").joinpath("static").iterdir()
        if (content_type := _TYPES.get(PurePath(file.name).suffix))
    }
    pages["/"] = pages.pop("/index.html")
    return pages


@contextmanager
def serve_dashboard(
    listen: str, read_status: Callable[[], dict[str, Any]], token: str
) -> Iterator[str]:
    """Yields the page's URL, which does not hold the token."""
    address, token = parse_listen(listen), token.strip()
    if not token:
        raise EdgeflError(
            "The dashboard's token is empty. Delete dashboard.token in the gateway's folder "
            "to get a new one."
        )
    site = _Site(StatusCache(read_status), _pages(), token)
    with serve_http(address, partial(_Dashboard, site)) as bound:
        yield f"http://{bound}/"
