"""RTSP URL parsing, credential redaction and allowlist matching."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from uvos_stream.errors import UsageError

# The credentials extend to the last `@`, because passwords often hold an unescaped `/`, `#` or `@`.
_URL_PATTERN = re.compile(
    r"rtsp://(?:(?P<credentials>.*)@)?(?P<netloc>[\w.:\[\]-]+)(?P<path>[/?][!-~]*)?", re.I | re.A
)


@dataclass(frozen=True, repr=False)
class RtspAddress:
    """A parsed `rtsp://` URL. Its string form omits the credentials and parameters.

    >>> from uvos_stream.live.cameras.address import RtspAddress
    >>> str(RtspAddress.from_url("rtsp://admin:secret@10.0.0.7/door?key=secret"))
    'rtsp://10.0.0.7:554/door'
    """

    host: str
    port: int
    credentials: str
    path: str

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Parse `url`, or raise a `UsageError` whose message does not include `url`."""
        try:
            match = _URL_PATTERN.fullmatch(url.strip())
            netloc = urlsplit(f"//{match['netloc']}") if match else None
            if match and netloc and netloc.hostname:
                credentials = [
                    quote(unquote(part), "") for part in (match["credentials"] or "").split(":", 1)
                ]
                return cls(
                    netloc.hostname, netloc.port or 554, ":".join(credentials), match["path"] or ""
                )
        except ValueError:
            pass
        raise UsageError("A camera's address must be rtsp://[USER:PASSWORD@]HOST[:PORT]/PATH.")

    def __repr__(self) -> str:
        # Some cameras accept the password as a parameter, in the query or in the path itself.
        return f"rtsp://{self._netloc}{re.split('[?=]', self.path)[0]}"

    def build_relay_url(self, port: int) -> str:
        """Return the full URL, including credentials, for a relay on the loopback `port`."""
        return (
            f"rtsp://{self.credentials}{'@' if self.credentials else ''}127.0.0.1:{port}{self.path}"
        )

    def is_allowed(self, allowlist: Iterable[str]) -> bool:
        """Return True if a `HOST`, `HOST:PORT` or network in `allowlist` matches this address.

        Host names are compared as strings, and are not resolved.
        """
        return any(
            entry.lower() in (self.host, self._netloc) or _contains_host(entry, self.host)
            for entry in allowlist
        )

    @property
    def _netloc(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _contains_host(network: str, host: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False
