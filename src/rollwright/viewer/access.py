"""Decide which requests the viewer's server answers."""

import ipaddress
import secrets
import socket
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Access:
    """Every request needs the token, since all users of a machine can reach its loopback."""

    names: frozenset[str]
    is_local: bool
    token: str = field(default_factory=lambda: secrets.token_urlsafe(24))

    @classmethod
    def when_listening_on(cls, host: str) -> Self:
        address = _address(host)
        if host == "localhost" or (address and address.is_loopback):
            return cls(frozenset({"localhost"}), is_local=True)
        names = {"localhost", host, socket.gethostname(), socket.gethostname().partition(".")[0]}
        return cls(frozenset(name.lower() for name in names), is_local=False)

    def allows_host(self, header: str) -> bool:
        """Check a Host header, since a web site that points its name at this machine would count as the page's origin.

        Any port will do, since a tunnel may change it.
        """
        try:
            name = urlsplit(f"//{header}").hostname or ""
        except ValueError:
            return False
        if address := _address(name):
            return address.is_loopback or not self.is_local
        return name in self.names

    def allows_token(self, given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), self.token.encode())


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
