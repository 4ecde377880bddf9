"""Downloads pictures, and only from the hosts that a server's owner has named."""

from __future__ import annotations

import http.client
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterable
from typing import Any

from ..errors import OptionError, RequestError
from .reading import MOST_BYTES, within_limit

FETCH_SECONDS, _MOST_REDIRECTS = 10, 5
_PORTS = {"http": 80, "https": 443}
#: It has no room for a user's name or an escape, which parsers of URLs read in different ways.
_AUTHORITY = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?")


class AllowedHosts:
    """Each of `names` is a host, which may have a port. Without one, all its ports are allowed."""

    def __init__(self, names: Iterable[str]) -> None:
        self._allowed: set[tuple[str, int | None]] = set()
        for name in names:
            if not (match := _AUTHORITY.fullmatch(name.lower())):
                raise OptionError(
                    f"--allowed-media-domains takes names such as images.example or images.example:8443, "
                    f"not {name!r}."
                )
            self._allowed.add((match[1], int(match[2]) if match[2] else None))

    def check(self, url: str) -> None:
        start = re.match(r"(https?)://([^/?#]*)", url.lower()) if url.isprintable() else None
        if not (start and (match := _AUTHORITY.fullmatch(start[2]))):
            raise RequestError("it leads to something other than a plain http or https URL.")
        host, port = match[1], int(match[2] or _PORTS[start[1]])
        if port > 65535 or not self._allowed & {(host, None), (host, port)}:
            raise RequestError(
                f"this server does not fetch from {start[2]:.200}. Send a data URL, or start the server with "
                "--allowed-media-domains."
            )


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    max_redirections = _MOST_REDIRECTS

    def __init__(self, hosts: AllowedHosts) -> None:
        self._hosts = hosts

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        fp.close()  # Otherwise urllib reads the redirect's own body, however long it is.
        self._hosts.check(newurl)
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def fetch(url: str, hosts: AllowedHosts) -> bytes:
    hosts.check(url)
    opener, deadline = urllib.request.build_opener(_CheckedRedirects(hosts)), time.monotonic() + FETCH_SECONDS
    # Some hosts refuse urllib's own name.
    opener.addheaders = [("User-Agent", "tank"), ("Accept", "image/png, image/jpeg, image/webp, image/gif")]
    data = bytearray()
    try:
        with opener.open(
            urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]"), timeout=FETCH_SECONDS
        ) as reply:
            while len(data) <= MOST_BYTES and (more := reply.read1(1 << 20)):
                data += more
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes more than {FETCH_SECONDS} s")
    except RequestError:
        raise
    except urllib.error.HTTPError as error:
        error.close()
        raise RequestError(f"its host answered with status {error.code}.") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        # The text of an HTTPException may quote what the host has sent.
        reason = getattr(error, "reason", error) if isinstance(error, OSError) else type(error).__name__
        raise RequestError(f"it cannot be fetched: {reason!s:.200}.") from None
    return within_limit(bytes(data))
