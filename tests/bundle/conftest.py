"""A stand-in for the hub on the loopback interface, for the real client to read and write."""

import base64
import hashlib
import json
import re

import pytest
from huggingface_hub import constants

from tests.loopback_hub import HubHandler, serving_as_the_hub

COMMIT, TOKEN = "c" * 40, "stand-in"


class Hub(HubHandler):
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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_as_the_hub(Hub, tmp_path / "default cache", monkeypatch) as server:
        server.repositories, server.created, server.downloads, server.requests = {}, [], [], 0
        server.token = TOKEN
        yield server
