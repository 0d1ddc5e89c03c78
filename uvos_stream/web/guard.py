"""Access control: `Host`, `Origin` and token checks that run before every route."""

import hmac
import ipaddress
import secrets
import socket
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field
from starlette.applications import Starlette
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from uvos_stream.config import Section
from uvos_stream.errors import UvosError
from uvos_stream.web.files import PAGE_HEADERS, read_page_files

MAX_BODY_BYTES = 2**14


class AccessSettings(Section):
    hosts: tuple[str, ...] = Field(
        (), description="Additional allowed host names of the server, such as a proxy's."
    )
    origins: tuple[str, ...] = Field(
        (), description="Additional origins whose pages may open a stream, as `https://HOST`."
    )


class HttpError(UvosError):
    """The rejection of a request, with its HTTP status code."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def is_loopback(host: str) -> bool:
    """Return True if `host` is `localhost` or a loopback IP address.

    >>> from uvos_stream.web.guard import is_loopback
    >>> is_loopback("localhost"), is_loopback("::1"), is_loopback("0.0.0.0")
    (True, True, False)
    """
    return host == "localhost" or (_is_ip_address(host) and ipaddress.ip_address(host).is_loopback)


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


@dataclass(frozen=True)
class Token:
    """The server's access token.

    Non-loopback connections always require it. With `is_always_required`, loopback connections
    require it too.
    """

    value: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)
    is_always_required: bool = False

    @classmethod
    def from_host(cls, host: str, configured_token: str | None) -> Token:
        """Return the token for a server that is bound to `host`.

        A non-empty `configured_token` is required on every connection. Otherwise a random token is
        generated, and is required on every connection unless `host` is a loopback address.
        """
        configured_token = (configured_token or "").strip()
        return (
            cls(configured_token, True)
            if configured_token
            else cls(is_always_required=not is_loopback(host))
        )

    def format_startup_message(self, host: str, port: int, configured_token: str | None) -> str:
        """Return a message with the page's URL on `host` and `port`, and any generated token."""
        hostname = socket.gethostname() if host in ("0.0.0.0", "::", "") else host
        url = f"http://[{hostname}]:{port}/" if ":" in hostname else f"http://{hostname}:{port}/"
        if self.is_always_required and not (configured_token or "").strip():
            token_line = f"Clients must send this token: {self.value}"
            return f"{token_line}\nServing on {url}#token={self.value} (Ctrl-C stops it)"
        return f"Serving on {url} (Ctrl-C stops it)"


def add_page(
    app: Starlette,
    directory: Path,
    access: AccessSettings,
    token: Token,
    max_body_bytes: int = MAX_BODY_BYTES,
) -> None:
    """Add routes for the static files in `directory` to `app`, and protect its other routes."""
    page_files = read_page_files(directory)
    for path, (content, media_type) in page_files.items():
        app.routes.append(
            Route(path, Response(content, 200, PAGE_HEADERS, media_type), methods=["GET"])
        )
    # Health probes send no token, and the page must load before it can send one.
    app.add_middleware(AccessMiddleware, access, token, {*page_files, "/healthz"}, max_body_bytes)


class AccessMiddleware:
    """ASGI middleware that rejects unauthorised or oversized requests before routing."""

    def __init__(
        self,
        app: ASGIApp,
        access: AccessSettings,
        token: Token,
        public_paths: Container[str] = (),
        max_body_bytes: int = MAX_BODY_BYTES,
    ) -> None:
        self._app = app
        self._public_paths = public_paths
        self._max_body_bytes = max_body_bytes
        self._token = token
        self._allowed_hosts = {host.lower() for host in access.hosts}
        self._allowed_origins = {origin.lower().rstrip("/") for origin in access.origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = (
            None if scope["type"] == "lifespan" else self._find_request_error(HTTPConnection(scope))
        )
        if not error:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            # Closing before the accept fails the handshake with status 403.
            await send({"type": "websocket.close", "code": 1008})
        else:
            status, detail = error
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
            await JSONResponse({"detail": detail}, status, headers)(scope, receive, send)

    def _find_request_error(self, request: HTTPConnection) -> tuple[int, str] | None:
        """Return the status code and message that reject `request`, or None if it is allowed."""
        headers = request.headers
        requires_token = self._token.is_always_required or not is_loopback(
            request.scope["server"][0]
        )
        host = headers.get("host", "").lower()
        if not self._is_allowed_host(host, requires_token):
            return 403, "The Host header is not allowed. Add the host name to access.hosts."
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in {
            f"http://{host}",
            f"https://{host}",
            *self._allowed_origins,
        }:
            return 403, "The Origin header is not allowed. Add the origin to access.origins."
        if requires_token and request.scope["path"] not in self._public_paths:
            # The query parameter exists because browsers cannot set headers on a WebSocket.
            client_token = request.query_params.get("token") or headers.get("authorization", "")
            client_token = client_token.removeprefix("Bearer ")
            if not hmac.compare_digest(client_token.encode(), self._token.value.encode()):
                return 401, "Send the server's token as `Authorization: Bearer TOKEN`."
        if (
            "transfer-encoding" in headers
            or int(headers.get("content-length", 0)) > self._max_body_bytes
        ):
            return 413, f"A body requires a Content-Length of at most {self._max_body_bytes} bytes."
        return None

    def _is_allowed_host(self, host: str, requires_token: bool) -> bool:
        try:
            hostname = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        # DNS rebinding can point another site's host name at this server, but not an IP address.
        is_direct_access = requires_token and (
            _is_ip_address(hostname) or hostname == socket.gethostname().lower()
        )
        return is_direct_access or is_loopback(hostname) or hostname in self._allowed_hosts
