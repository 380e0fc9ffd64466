"""The values of --host, --allow-host and --allow-origin, as people write them."""

import ipaddress
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hotset.host.errors import HotsetError

ANYTHING = ".*"

_URL = re.compile(
    r"(?:(?P<scheme>[a-z][a-z0-9+.-]*)://)?(?P<host>\[[0-9a-f:.]+\]|[^/:@?#\[\]]*)(?::(?P<port>[0-9]{1,5}|\*))?"
    r"(?P<path>[/?#].*)?"
)
_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_WEB_PORTS = {"http": 80, "https": 443}


class _Url(NamedTuple):
    scheme: str | None
    host: str  # an IPv6 address keeps its brackets
    port: str | None
    path: str | None


def address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def listening_host(text: str) -> str:
    """Checks --host, and returns it without brackets."""
    host = text.strip()
    if address(host.strip("[]")):
        return host.strip("[]")
    url = _split(host)
    if host.isdecimal() and host != "0":
        remedy = f"Write --port {host}."
    elif host == "*":
        remedy = "Write --host 0.0.0.0 for every address."
    elif host.endswith(".sock"):
        remedy = "The server listens on TCP only, so give one such as 127.0.0.1."
    elif url and not (url.scheme or url.port or url.path):
        return host
    elif url and host.isprintable() and (url.host or url.port):
        remedy = f"Write --host {url.host.strip('[]') or '0.0.0.0'}" + (f" --port {url.port}." if url.port else ".")
    else:
        remedy = "Give one such as 127.0.0.1."
    raise HotsetError(f"--host takes an address or a name alone, not {text!r}. {remedy}")


def host_patterns(values: Sequence[str], keyed: bool) -> Iterator[str]:
    """Turns --allow-host into regular expressions for a name in lower case, with no port."""
    for value in _each(values):
        url = _split(value)
        if url and url.host == "*":
            yield _anything("--allow-host", value, keyed)
        elif address(value):
            yield re.escape(value)
        elif url and not url.scheme and url.path and address(url.host):
            raise HotsetError(
                f"--allow-host cannot be {value!r}: it takes this machine's names, not its clients' addresses. "
                "To let other machines in, use --host 0.0.0.0 with --api-key."
            )
        elif url and (pattern := _host_pattern(url.host)):
            yield pattern
        else:
            raise HotsetError(f"--allow-host cannot be {value!r}: give a name such as box.lan, or *.ts.net.")


def origin_patterns(values: Sequence[str], keyed: bool) -> Iterator[str]:
    """Turns --allow-origin into regular expressions for what browsers send as Origin."""
    for value in _each(values):
        url = _split(value)
        if value == "*":
            yield _anything("--allow-origin", value, keyed)
        elif value.lower() == "null":  # any page can have this origin, in a sandboxed frame
            _anything("--allow-origin", value, keyed)
            yield "null"
        elif url and url.scheme and url.scheme not in _WEB_PORTS:  # an extension or a webview, whose id is no name
            host = ANYTHING if url.host == "*" else re.escape(url.host).replace(r"\*", "[^/:]*")
            yield f"{re.escape(url.scheme)}://{host}{_port_pattern(url)}"
        elif url and url.scheme and url.host == "*":
            _anything("--allow-origin", value, keyed)
            yield f"{url.scheme}://[^/]+{_port_pattern(url)}"
        elif url and url.scheme and (pattern := _host_pattern(url.host)) and _is_port(url.port):
            yield f"{url.scheme}://{pattern}{_port_pattern(url)}"
        else:
            raise HotsetError(
                f"--allow-origin cannot be {value!r}: give a scheme and a name, such as http://localhost:3000, "
                "http://localhost:* or https://*.example.com."
            )


def _each(values: Sequence[str]) -> list[str]:
    """Splits lists. Quotes get this far from the files of Docker and systemd."""
    return [word for value in values for word in re.findall(r"[^\s,;\"']+", value)]


def _split(value: str) -> _Url | None:
    match = _URL.fullmatch(value.lower())
    return _Url(**match.groupdict()) if match else None


def _anything(flag: str, value: str, keyed: bool) -> str:
    if not keyed:
        raise HotsetError(f"{flag} {value!r} would let any web page use the model. Name each one, or add --api-key.")
    return ANYTHING


def _host_pattern(host: str) -> str | None:
    """Gives a host's pattern. `*.name` is anything under the name, and `.name` is the name itself too."""
    if host.startswith("["):
        parsed = address(host[1:-1])
        return re.escape(f"[{parsed}]") if parsed else None
    if host.startswith("*."):
        below, name = r"[a-z0-9_.-]+\.", host[2:]
    elif host.startswith("."):
        below, name = r"(?:[a-z0-9_.-]+\.)?", host[1:]
    else:
        below, name = "", host
    try:
        name = name.removesuffix(".").encode("idna").decode()
    except UnicodeError:
        return None
    return below + re.escape(name) + r"\.?" if _NAME.fullmatch(name) else None


def _is_port(port: str | None) -> bool:
    return port is None or port == "*" or int(port) < 1 << 16


def _port_pattern(url: _Url) -> str:
    """Browsers leave out a scheme's own port."""
    if url.port is None:
        return ""
    if url.port == "*":
        return "(?::[0-9]+)?"
    port = int(url.port)
    return f"(?::{port})?" if port == _WEB_PORTS.get(url.scheme or "") else f":{port}"
