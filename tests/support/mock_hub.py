"""As much of the Hugging Face hub as its client needs to download, served from folders on loopback."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REVISION = "1234" * 10


class MockHub(ThreadingHTTPServer):
    """Repository org/name is the folder `root`/org/name."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = 0
        self.downloads = []  # the files that were asked for whole
        self.refusal = None  # the status and error code for every request
        self.gated = False
        self.down = False  # hangs up on every request
        self.cut = None  # the name of a file of which only half arrives

    def repo(self, name):
        (folder := self.root / name).mkdir(parents=True, exist_ok=True)
        return folder


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        path = self.path.partition("?")[0]
        if hub.down:
            return
        if hub.refusal:
            self._refuse(*hub.refusal)
        elif path.startswith("/api/models/"):
            self._describe(path.removeprefix("/api/models/"))
        elif hub.gated:
            self._refuse(401, "GatedRepo")
        else:
            repo, _, name = path[1:].partition(f"/resolve/{REVISION}/")
            self._send_file(hub.root / repo / name)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _describe(self, repo):
        if not (folder := self.server.root / repo).is_dir():
            return self._refuse(401, "RepoNotFound")
        files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*") if path.is_file()]
        return self._reply(200, json.dumps({"id": repo, "sha": REVISION, "siblings": files}).encode(), {})

    def _send_file(self, path):
        if not path.is_file():
            return self._refuse(404, "EntryNotFound")
        data = path.read_bytes()
        if self.command == "GET" and "Range" not in self.headers:
            self.server.downloads.append(path.name)
        headers = {"X-Repo-Commit": REVISION, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        return self._reply(200, data, headers, len(data) // 2 if path.name == self.server.cut else None)

    def _refuse(self, status, code):
        self._reply(status, b"", {"X-Error-Code": code})

    def _reply(self, status, body, headers, sent=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])
