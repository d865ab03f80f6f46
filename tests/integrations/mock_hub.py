"""A Hugging Face Hub on loopback, with just the routes that uploading and downloading use."""

import base64
import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import _http


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history = {}  # for each repository, its files after each commit, by hash
        self.private = {}

    def commit_files(self, repo, files):
        history = self.history.setdefault(repo, {})
        sha = hashlib.sha1(f"{repo} {len(history)}".encode()).hexdigest()
        history[sha] = (self.get_files(repo) if history else {}) | files
        return sha

    def upload_directory(self, repo, directory):
        return self.commit_files(repo, {path.name: path.read_bytes() for path in directory.iterdir()})

    def resolve_revision(self, repo, revision="main"):
        return list(self.history[repo])[-1] if revision == "main" else revision

    def get_files(self, repo, revision="main"):
        return self.history[repo][self.resolve_revision(repo, revision)]


class _RequestHandler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        lines = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        if path == "/api/repos/create":
            repo = f"{lines[0]['organization']}/{lines[0]['name']}"
            if repo not in hub.history:
                hub.commit_files(repo, {})
                hub.private[repo] = bool(lines[0].get("private")) or lines[0].get("visibility") == "private"
            self.send_reply({"url": f"{hub.url}/{repo}"})
        elif "/preupload/" in path:
            self.send_reply(
                {"files": [f | {"uploadMode": "regular", "shouldIgnore": False} for f in lines[0]["files"]]}
            )
        elif match := re.fullmatch("/api/models/(.+)/commit/main", path):
            files = [line["value"] for line in lines if line["key"] == "file"]
            sha = hub.commit_files(match[1], {file["path"]: base64.b64decode(file["content"]) for file in files})
            self.send_reply({"commitUrl": f"{hub.url}/{match[1]}/commit/{sha}", "commitOid": sha})
        else:
            self.send_reply({}, 200 if path == "/api/validate-yaml" else 404)

    def do_GET(self):
        route = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?"
        match, hub = re.fullmatch(route, unquote(urlsplit(self.path).path)), self.server
        if not match or match[1] not in hub.history:
            return self.send_reply({}, 404, X_Error_Code="RepoNotFound")
        repo, route_name, revision, name = match.groups()
        if (sha := hub.resolve_revision(repo, revision or "main")) not in hub.history[repo]:
            return self.send_reply({}, 404, X_Error_Code="RevisionNotFound")
        files = hub.get_files(repo, sha)
        etags = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if route_name == "tree":
            listed = [path for path in files if path.startswith(name)]
            return self.send_reply(
                [{"type": "file", "path": p, "size": len(files[p]), "oid": etags[p]} for p in listed]
            )
        if route_name != "resolve":
            return self.send_reply({"id": repo, "sha": sha, "siblings": [{"rfilename": path} for path in files]})
        if name not in files:
            return self.send_reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        return self.send_reply(files[name], ETag=f'"{etags[name]}"', X_Repo_Commit=sha)

    do_HEAD = do_GET


@contextlib.contextmanager
def serve_mock_hub(monkeypatch, cache_directory):
    """In the block huggingface_hub connects to a new `MockHub`, and a request for any other address fails the test."""
    hub = MockHub()

    def prepare_request(request):
        assert str(request.url).startswith(f"{hub.url}/"), f"a request for {request.url}"
        # huggingface_hub binds the environment's timeouts as default arguments at import.
        request.extensions["timeout"] = dict.fromkeys(["connect", "read", "write", "pool"], 30)

    def create_client():
        client = _http.default_client_factory()
        client.event_hooks["request"].insert(0, prepare_request)
        return client

    settings = {
        "ENDPOINT": hub.url,
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_CACHE": str(cache_directory),
    }
    settings["HUGGINGFACE_CO_URL_TEMPLATE"] = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    huggingface_hub.set_client_factory(create_client)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
        huggingface_hub.set_client_factory(_http.default_client_factory)
