"""Requests to the hub: they wait when told to, go on where a connection dropped, and fail with a remedy."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import TypeVar

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from hotset.host.errors import HubError

log = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_SECONDS = 20
RETRY_DELAYS = (1, 2, 4, 8, 16)  # seconds before each new try; they start again whenever bytes arrive
MAX_RETRY_DELAY = 600  # the hub counts requests over five minutes
MAX_REQUEST_BYTES = 8 << 30  # the hub serves its largest files only in ranges

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PROXY_VARIABLES = ("all_proxy", "https_proxy", "http_proxy")


@dataclass(frozen=True)
class Listing:
    repo: str  # as the hub spells it
    revision: str
    files: list[str]


@dataclass(frozen=True)
class RemoteFile:
    """One file of one revision."""

    repo: str
    name: str
    url: str
    size: int
    etag: str  # the hub's hash of the contents

    def read(self, start: int, size: int) -> bytes:
        """Reads `size` bytes, or fewer if the file ends first."""
        return b"".join(self._chunks(start, min(start + size, self.size), ranged=True))

    def rest(self, start: int) -> Iterator[bytes]:
        """Yields all from byte `start` on, in pieces as they arrive."""
        return self._chunks(start, self.size, ranged=self.size > MAX_REQUEST_BYTES)

    def _chunks(self, start: int, stop: int, ranged: bool) -> Iterator[bytes]:
        delays = iter(RETRY_DELAYS)
        with _explained(self.repo):
            while start < stop:
                try:
                    for chunk in self._request(start, stop, ranged or start > 0):
                        start += len(chunk)
                        delays = iter(RETRY_DELAYS)
                        yield chunk
                except httpx2.HTTPError as error:
                    _wait_or_raise(self.repo, error, delays)

    def _request(self, start: int, stop: int, ranged: bool) -> Iterator[bytes]:
        """Yields at least one byte from one request. The client drops the token on a redirect to another host."""
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        if ranged:
            headers["Range"] = f"bytes={start}-{min(stop, start + MAX_REQUEST_BYTES) - 1}"
        with _session().stream("GET", self.url, headers=headers, follow_redirects=True, timeout=_timeout()) as reply:
            hub.hf_raise_for_status(reply)
            served = re.match(r"bytes (\d+)-", reply.headers.get("Content-Range", ""))
            position = int(served[1]) if served else 0  # a mirror may ignore the range, and send it all
            if position > start:
                raise httpx2.RemoteProtocolError("the server sent another part of the file")
            for chunk in reply.iter_bytes():
                if wanted := chunk[max(start - position, 0) : max(stop - position, 0)]:
                    yield wanted
                position += len(chunk)
                if position > stop:
                    return
            if position <= start:
                raise httpx2.RemoteProtocolError("the server sent less than the whole file")


def list_repo(repo: str) -> Listing:
    """Lists the main branch. With no network it fails at once, since the cache may do instead."""
    info = _with_retries(repo, lambda: hub.HfApi().model_info(repo, timeout=TIMEOUT_SECONDS), reconnect=False)
    if not re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", info.id) or not re.fullmatch(r"\w+", info.sha or "main"):
        raise HubError(f"{repo}: {constants.ENDPOINT} did not answer as the hub does. Check HF_ENDPOINT.")
    files = [sibling.rfilename for sibling in info.siblings or []]
    return Listing(info.id, info.sha or "main", list(filter(_stays_inside, files)))


def remote_file(listing: Listing, name: str) -> RemoteFile:
    url = hub.hf_hub_url(listing.repo, name, revision=listing.revision)
    found = _with_retries(listing.repo, lambda: hub.get_hf_file_metadata(url, timeout=_timeout()))
    if found.size is None or not re.fullmatch(r"[\w+=-]{1,128}", found.etag or ""):
        raise HubError(f"{listing.repo}: {constants.ENDPOINT} gave no size or no hash for {name}. Check HF_ENDPOINT.")
    return RemoteFile(listing.repo, name, url, found.size, str(found.etag))


def _stays_inside(name: str) -> bool:
    return "\0" not in name and all(part not in ("", ".", "..") for part in name.split("/"))


def _timeout() -> float:
    return max(TIMEOUT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)


def _session() -> httpx2.Client:
    """Returns the client that `huggingface_hub` shares.

    Desktops write a proxy as socks://, which it knows as socks5h://.
    """
    given = {name: value for name, value in os.environ.items() if name.lower() in _PROXY_VARIABLES}
    socks = {name: value for name, value in given.items() if value.startswith("socks://")}
    os.environ.update({name: value.replace("socks", "socks5h", 1) for name, value in socks.items()})
    try:
        return hub.get_session()
    except (ValueError, httpx2.InvalidURL) as error:
        raise httpx2.ProxyError("its address must start with http://, https://, socks5:// or socks5h://") from error
    finally:
        os.environ.update(socks)


def _with_retries(repo: str, request: Callable[[], T], reconnect: bool = True) -> T:
    delays = iter(RETRY_DELAYS)
    with _explained(repo):
        _session()
        while True:
            try:
                return request()
            except httpx2.HTTPError as error:
                if not reconnect and isinstance(error, httpx2.TransportError):
                    raise
                _wait_or_raise(repo, error, delays)


def _wait_or_raise(repo: str, error: httpx2.HTTPError, delays: Iterator[int]) -> None:
    """Waits if the trouble may pass and tries are left."""
    status = _status(error)
    passing = status in _PASSING_STATUSES or isinstance(error, httpx2.TransportError)
    delay = next(delays, None)
    if not passing or delay is None or _asked_delay(error) > MAX_RETRY_DELAY:
        raise error
    delay = max(delay, _asked_delay(error))
    cause = f"the hub answered HTTP {status}" if status else f"the connection failed ({_first_line(error)})"
    log.warning("%s: %s. Trying again in %d s.", repo, cause, delay)
    time.sleep(delay)


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _asked_delay(error: BaseException) -> int:
    """Returns the seconds that a refusal asks for, by Retry-After in either form or by the hub's RateLimit."""
    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    headers = error.response.headers
    after = headers.get("Retry-After", "")
    rate_limit = headers.get("RateLimit", "")
    if seconds := re.fullmatch(r"(\d{1,9})(\.\d*)?", after) or re.search(r"r=0;\s*t=(\d{1,9})", rate_limit):
        return int(seconds[1])
    with suppress(ValueError, OverflowError):
        return int(parsedate_to_datetime(after).timestamp() - time.time()) + 1
    return 0


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client lets through the errors of its HTTP, proxy and JSON libraries
        raise HubError(f"{repo}: {_explain(error, repo)}") from error


def _explain(error: BaseException, repo: str) -> str:
    status = _status(error)
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then run `hf auth login`."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"the repository lacks {error.response.url.path.rpartition('/')[2]}. Choose another model or quant."
    if status in (401, 404) or isinstance(error, errors.HFValidationError):
        return (
            "there is no such file or folder, and no such model on the hub. "
            "Check the name, and if the model is private, run `hf auth login`."
        )
    if status == 429:
        when = f"in {delay} s" if (delay := _asked_delay(error)) > 0 else "later"
        return f"the hub has had too many requests (HTTP 429). Try again {when}, or raise the limit by `hf auth login`."
    if status:
        return f"the hub refused (HTTP {status}). Try again later, or pass a local file or folder."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "the model is not on this machine, and HF_HUB_OFFLINE is set. Unset it, or pass a local file or folder."
    proxies = sorted(name for name, value in os.environ.items() if value and name.lower() in _PROXY_VARIABLES)
    if proxies and isinstance(error, httpx2.ProxyError):
        return f"the proxy cannot be used ({_first_line(error)}). Check {' and '.join(proxies)}."
    suspects = " and ".join(["the network", *proxies])
    return f"the download failed ({_first_line(error)}). Check {suspects} and try again: it goes on from where it was."


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:200] or type(error).__name__
