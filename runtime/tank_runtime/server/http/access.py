"""Who may call the server: which web pages, under which host names and with which keys."""

from __future__ import annotations

import hashlib
import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import ApiError
from .error_replies import error_response


@dataclass(frozen=True)
class Access:
    api_keys: Sequence[str] = ()
    cors_origins: Sequence[str] = ()
    #: The names that `Host` may hold, besides this machine's own. "*" allows any.
    allowed_hosts: Sequence[str] = ()


def host_name(authority: str) -> str:
    """Returns the host of `HOST`, `HOST:PORT` or `[IPV6]:PORT`, in lower case."""
    host, _, port = authority.rpartition(":")
    has_port = port.isdigit() and (host.endswith("]") or ":" not in host)
    return (host if host and has_port else authority).lower().strip("[]").removesuffix(".")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class RefuseForeignPages:
    """Keeps web pages from using the server through their visitors' browsers.

    A page can POST to any address without asking first, and `Origin` gives that away. It can also point its
    own name at this machine (DNS rebinding) and then read the replies, and `Host` gives that away.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._origins = app, set(access.cors_origins)
        self._hosts = set(map(host_name, access.allowed_hosts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if not self._allows_host(host_name(host)):
            message = f"This server does not answer to the host {host[:200]!r}. Add it with --allowed-host."
            app: ASGIApp = error_response(scope, ApiError(403, message, code="host_not_allowed"))
        elif origin is not None and not self._allows_origin(origin, host):
            message = f"Pages from {origin[:200]!r} may not call this server. Add it with --cors-origin."
            app = error_response(scope, ApiError(403, message, code="origin_not_allowed"))
        else:
            app = self._app
        await app(scope, receive, send)

    def _allows_host(self, host: str) -> bool:
        return is_loopback(host) or bool(self._hosts & {host, "*"})

    def _allows_origin(self, origin: str, host: str) -> bool:
        own = origin.lower() in (f"http://{host}", f"https://{host}")
        return own or bool(self._origins & {origin, "*"})


class Identify:
    """Checks the API key, and leaves a digest of it in the scope as `credential`.

    A server without keys still tells its clients apart by the keys that they send.
    """

    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app, self._digests = app, [_digest(key) for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        sent = [_digest(key.strip()) for key in keys if key.strip()]
        if not self._digests:
            scope["credential"] = b"".join(dict.fromkeys(sent))
        elif valid := [
            one for one in sent if any(secrets.compare_digest(one, each) for each in self._digests)
        ]:
            scope["credential"] = valid[0]
        elif scope["path"] != "/health":
            message = (
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key`."
            )
            app = error_response(scope, ApiError(401, message, code="invalid_api_key"))
        await app(scope, receive, send)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
