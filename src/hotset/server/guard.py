"""Who may ask: checks of Host, Origin and the API key, ahead of every route."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from hotset.host.errors import HotsetError
from hotset.server.errors import ApiError
from hotset.server.metrics import Metrics

_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
_HOST = re.compile(r"(?:\[(.+)\]|([^:]+?)\.?)(?::[0-9]*)?")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*]+")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _name(host: str) -> str:
    """Without its port."""
    return match[1] or match[2] if (match := _HOST.fullmatch(host.lower())) else ""


@dataclass(frozen=True)
class Access:
    key: str | None
    names: frozenset[str] | None  # that Host may hold, besides addresses; None allows any
    origins: frozenset[str]

    @classmethod
    def from_flags(
        cls, host: str, key: str | None, no_auth: bool, hosts: Sequence[str], origins: Sequence[str]
    ) -> "Access":
        address = _address(host)
        loopback = address.is_loopback if address else host.lower() == "localhost"
        if key is not None and no_auth:
            raise HotsetError("--api-key and --no-auth rule each other out. Give one of them.")
        if key is not None and not re.fullmatch("[!-~]+", key):
            raise HotsetError("--api-key is empty, or has a space or a character that is not ASCII. Choose another.")
        if not (loopback or key or no_auth):
            raise HotsetError(
                f"--host {host} lets other machines connect. Add --api-key KEY, or --no-auth to let anyone in."
            )
        origins = [origin.lower().rstrip("/") for origin in origins]
        for origin in origins:
            if not _ORIGIN.fullmatch(origin):
                raise HotsetError(f"--allow-origin cannot be {origin!r}: give one such as http://localhost:3000.")
        own = socket.gethostname()
        names = frozenset(map(_name, (*_LOCAL_NAMES, host, own, f"{own}.local", *hosts))) - {""}
        return cls(key, None if key and not loopback else names, frozenset(origins))

    def check_source(self, request: HTTPConnection) -> None:
        """A page that points its own name at this machine shows in Host. Any other page shows in Origin."""
        host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
        name = _name(host)
        if not (self.names is None or name in self.names or name.endswith(".localhost") or _address(name)):
            raise ApiError(403, f"The Host {host!r:.100} is not allowed. Start the server with --allow-host NAME.")
        if origin is not None and origin not in self.origins and origin != f"http://{host}":
            raise ApiError(403, f"The Origin {origin!r:.100} is not allowed. Start the server with --allow-origin URL.")

    def check_key(self, request: HTTPConnection) -> None:
        if self.key is None or request.scope["path"] == "/health":
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offered = [request.headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
        if not any(hmac.compare_digest(one.encode(), self.key.encode()) for one in offered):
            message = "The API key is missing or wrong. Send it as a Bearer token or in x-api-key."
            raise ApiError(401, message, {"WWW-Authenticate": "Bearer"})


def guarded(app: ASGIApp, access: Access, metrics: Metrics) -> ASGIApp:
    """A browser's preflight carries no key, so it is answered between the two checks."""

    def behind(check: Callable[[HTTPConnection], None], inner: ASGIApp) -> ASGIApp:
        async def checked(scope: Scope, receive: Receive, send: Send) -> None:
            request = HTTPConnection(scope)
            try:
                check(request)
            except ApiError as error:
                await metrics.refusal(request, error)(scope, receive, send)
            else:
                await inner(scope, receive, send)

        return checked

    app = behind(access.check_key, app)
    if access.origins:
        app = CORSMiddleware(app, access.origins, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])
    return behind(access.check_source, app)
