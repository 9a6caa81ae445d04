"""A stand-in for the hub on the loopback interface, for the real client to read and write."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tests.loopback_hub import serving_as_the_hub

COMMIT, TOKEN = "c" * 40, "stand-in"


class Hub(BaseHTTPRequestHandler):
    """Every repository is private, and has one commit."""

    def do_GET(self):
        repository, kind, name = self.parts()
        if (files := self.server.repositories.get(repository)) is None or not self.has_token():
            return self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        if kind != "resolve":
            tree = [{"type": "file", "path": path, "size": 1, "oid": ""} for path in files]
            info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
            return self.answer(([] if name else tree) if kind == "tree" else info)
        headers = {"X-Repo-Commit": COMMIT}
        if name not in files:
            return self.answer({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.downloads.append(name)
        return self.answer(
            files[name], 200, headers | {"ETag": hashlib.sha1(files[name]).hexdigest()}
        )

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repository, kind, _ = self.parts()
        if not self.has_token():
            return self.answer({}, 401)
        if repository == "repos/create":
            self.server.created.append(asked := json.loads(body))
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            self.server.repositories.setdefault(name, {})
            return self.answer({"url": f"{constants.ENDPOINT}/{name}"})
        if kind == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = [{"path": p, "uploadMode": "regular", "shouldIgnore": False} for p in paths]
            return self.answer({"files": modes})
        if kind == "commit":
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    content = base64.b64decode(line["value"]["content"])
                    self.server.repositories[repository][line["value"]["path"]] = content
        address = f"{constants.ENDPOINT}/{repository}/commit/{COMMIT}"
        return self.answer({"commitUrl": address, "commitOid": COMMIT})

    def parts(self):
        self.server.requests += 1
        form = r"/(?:api/(?:models/)?)?([\w-]+/?[\w-]*)/?(\w*)/?\w*/?([^?]*)"
        return re.match(form, self.path).groups()

    def has_token(self):
        return self.headers["Authorization"] == f"Bearer {TOKEN}"

    def answer(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.repositories, server.created, server.downloads, server.requests = {}, [], [], 0
    server.token = TOKEN
    with serving_as_the_hub(server, tmp_path / "default cache", monkeypatch):
        yield server
