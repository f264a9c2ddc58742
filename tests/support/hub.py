"""A stand-in for the Hugging Face hub, on loopback, with one repository."""

import hashlib
import json
import socket
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

REPO = "acme/tiny"
DRAFT = "acme/draft"  # has the same files
COMMITS = {"main": "a" * 40, "refs/pr/1": "b" * 40}


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's HTTP interface as one model needs."""

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        path = path.replace(DRAFT, REPO)
        hub.requests.append((self.command, path))
        if hub.refusal and path.startswith(hub.refusal[0]):
            self.reply(*hub.refusal[1:])
        elif path.startswith(f"/api/models/{REPO}/revision/"):
            self.describe(path.partition("/revision/")[2])
        elif path.startswith((f"/api/models/{REPO}/tree/", f"/api/models/{REPO}/paths-info/")):
            entries = [{"type": "file", "path": n, "size": len(c), "oid": "0"} for n, c in hub.files.items()]
            self.reply(200, {}, json.dumps(entries).encode())
        elif not path.startswith(f"/{REPO}/resolve/"):
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            self.send_file(*path.partition("/resolve/")[2].split("/", 1))

    do_HEAD = do_POST = do_GET

    def describe(self, revision):
        commit = COMMITS.get(revision, revision)
        if commit not in COMMITS.values():
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        siblings = [{"rfilename": name} for name in self.server.files]
        return self.reply(200, {}, json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode())

    def send_file(self, commit, name):
        if name == self.server.failing and self.command == "GET":
            return self.reply(400, {})
        body, status = self.server.files[name], 200
        body = body.encode() if isinstance(body, str) else body
        etag = hashlib.sha1(name.encode() + body).hexdigest()
        if wanted := self.headers["Range"]:
            first, _, last = wanted.removeprefix("bytes=").partition("-")
            body, status = body[int(first) : int(last or len(body)) + 1], 206
        self.server.sent[name] += len(body) * (self.command == "GET")
        return self.reply(status, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, body)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def allow_only(address, monkeypatch):
    """If a new client version finds its way around the mock, the test fails and nothing is sent."""
    look_up = socket.getaddrinfo

    def guarded(host, port, *args, **kwargs):
        if (host, port) != address:
            pytest.fail(f"The hub client tried to reach {host}:{port}")
        return look_up(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@contextmanager
def mock_hub(files, cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = files
        server.requests, server.token, server.failing = [], None, None
        server.sent = Counter()  # the bytes of each file
        server.refusal = None  # the start of the paths, the status, the headers and the body
        # The client works out both of these from HF_ENDPOINT when it is imported.
        endpoint = f"http://127.0.0.1:{server.server_port}"
        file_url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        allow_only(server.server_address, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "hf_stranger")
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
