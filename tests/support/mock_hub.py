"""As much of the Hugging Face hub as a download needs, and a SOCKS proxy in front of it, served on loopback."""

import hashlib
import json
import re
import socket
import socketserver
import struct
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REVISION = "1234" * 10


class MockHub(ThreadingHTTPServer):
    """Repository org/name is the folder `root`/org/name."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revision = REVISION
        self.requests = 0
        self.downloads = []  # the files that were asked for whole
        self.starts = []  # the name and first byte of each file or range that was served
        self.sent = Counter()  # bytes, by name
        self.tokens = set()  # the Authorization headers seen, or None

        self.refusal = None  # the status and error code for every request
        self.busy = {}  # by "list", "HEAD" or "GET", the statuses and headers of the next refusals
        self.gated = False
        self.down = False  # hangs up on every request
        self.cut = None  # the name of a file of which only the first half ever arrives
        self.drops = []  # the bytes of a file at which the next replies that reach them end
        self.stall = None  # the name of a file, and the byte at which a reply waits for `go_on`
        self.go_on = threading.Event()
        self.ignores_range = False
        self.garbled = None  # the name of a file whose last byte arrives wrong
        self.etag = None  # for every file, in place of its hash
        self.storage = None  # the address to which files are redirected

    def repo(self, name):
        (folder := self.root / name).mkdir(parents=True, exist_ok=True)
        return folder

    def handle_error(self, *_):
        """Clients hang up, and are killed."""


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def etag_of(path):
    """The hub names weights by their SHA-256, and small files as Git does."""
    data = path.read_bytes()
    if path.suffix in (".gguf", ".safetensors"):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        hub.tokens.add(self.headers.get("Authorization"))
        path = unquote(self.path.partition("?")[0])
        listing = path.startswith("/api/models/")
        if hub.down:
            return
        if hub.refusal:
            self._refuse(*hub.refusal)
        elif waiting := hub.busy.get("list" if listing else self.command):
            status, headers = waiting.pop(0)
            self._reply(status, headers)
        elif listing:
            self._describe(path.removeprefix("/api/models/"))
        elif hub.gated:
            self._refuse(401, "GatedRepo")
        else:
            repo, _, name = path[1:].partition(f"/resolve/{hub.revision}/")
            self._send_file(hub.root / repo / name)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _describe(self, repo):
        if not (folder := self.server.root / repo).is_dir():
            return self._refuse(401, "RepoNotFound")
        files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*") if path.is_file()]
        body = json.dumps({"id": repo, "sha": self.server.revision, "siblings": files}).encode()
        self._reply(200, {}, len(body))
        return self.wfile.write(body)

    def _send_file(self, path):
        hub = self.server
        if not path.is_file():
            return self._refuse(404, "EntryNotFound")
        size, etag = path.stat().st_size, f'"{hub.etag or etag_of(path)}"'
        headers = {"X-Repo-Commit": hub.revision}
        if hub.storage:
            linked = {"Location": hub.storage + self.path, "X-Linked-Etag": etag, "X-Linked-Size": size}
            return self._reply(302, headers | linked)
        status, start, stop = 200, 0, size
        if (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))) and not hub.ignores_range:
            status, start, stop = 206, int(asked[1]), min(int(asked[2]) + 1, size)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self._reply(status, headers | {"ETag": etag}, stop - start)
        if self.command == "HEAD":
            return None
        if not asked:
            hub.downloads.append(path.name)
        hub.starts.append((path.name, start))
        return self._send_bytes(path, start, stop)

    def _send_bytes(self, path, start, stop):
        hub, data = self.server, path.read_bytes()
        if path.name == hub.garbled:
            data = data[:-1] + bytes([data[-1] ^ 1])
        if path.name == hub.cut:
            stop = min(stop, len(data) // 2)
        if hub.drops and start <= hub.drops[0] < stop:
            stop = hub.drops.pop(0)
        if hub.stall and hub.stall[0] == path.name and start < hub.stall[1] < stop:
            middle, hub.stall = hub.stall[1], None
            self._write(path.name, data[start:middle])
            hub.go_on.wait(120)
            start = middle
        self._write(path.name, data[start:stop])

    def _write(self, name, data):
        self.server.sent[name] += len(data)
        self.wfile.write(data)

    def _refuse(self, status, code):
        self._reply(status, {"X-Error-Code": code})

    def _reply(self, status, headers, length=0):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, value)
        self.end_headers()


class MockProxy(socketserver.ThreadingTCPServer):
    """A SOCKS5 proxy that notes where it is asked to connect, and always connects to `hub`."""

    daemon_threads = True

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.hub = hub
        self.port = self.server_address[1]
        self.asked = set()  # ports


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        client.recv(257)
        client.sendall(b"\5\0")  # no password
        self.server.asked.add(struct.unpack(">H", client.recv(262)[-2:])[0])
        client.sendall(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(self.server.hub.server_address) as upstream:
            threading.Thread(target=_relay, args=(client, upstream), daemon=True).start()
            _relay(upstream, client)


def _relay(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
