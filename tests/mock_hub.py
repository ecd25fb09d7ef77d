"""A Hub on loopback, with the routes and answers that huggingface_hub's client relies on.

Every file travels in the commit itself ("regular" mode). LFS and Xet can only be made to fail.
"""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN, USER = "hf_mock", "someone"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # (kind, name) -> {"private", "files", "commits"}
        self.commit_faults = []  # statuses, "drop" or `answer`'s arguments, for the next commits
        self.card_faults = []  # the same, for the next checks of a card
        self.upload_fault = None  # `answer`'s arguments, for every upload through LFS or Xet
        self.token, self.is_paid = {"role": "write"}, True


def _sha(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


def _key(asked):
    return asked.get("type") or "model", f"{asked['organization']}/{asked['name']}"


def _blob(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle_any(self):
        path = unquote(urlparse(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/storage" or "xet-write-token" in path:
            return self.answer(*self.server.upload_fault)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid credentials"}, 401)
        if path == "/api/whoami-v2":
            return self.answer(
                {"name": USER, "orgs": [], "auth": {"accessToken": self.server.token}}
            )
        if path == "/api/repos/delete":
            del self.server.repos[_key(json.loads(body))]
            return self.answer({})
        if path == "/api/validate-yaml":
            if self.server.card_faults:
                return self.answer(*self.server.card_faults.pop(0))
            return self.answer({"errors": [], "warnings": []})
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path.endswith("/lfs/objects/batch"):
            actions = {"actions": {"upload": {"href": f"{self.server.url}/storage"}}}
            return self.answer({"objects": [o | actions for o in json.loads(body)["objects"]]})
        match = re.match(r"/(?:api/)?(?:(model|space)s/)?([^/]+/[^/]+)/?(\w*)/?[^/]*/?(.*)", path)
        repo = match and self.server.repos.get((match[1] or "model", match[2]))
        if not repo:
            return self.answer({"error": "Not found"}, 404, X_Error_Code="RepoNotFound")
        files, action = repo["files"], match[3]
        if action == "resolve" and repo.get("gated"):
            return self.answer({"error": "Access is restricted"}, 403, X_Error_Code="GatedRepo")
        if action == "preupload":
            modes = {"uploadMode": "lfs" if self.server.upload_fault else "regular"}
            modes["shouldIgnore"] = False
            return self.answer(
                {"files": [{"path": f["path"], **modes} for f in json.loads(body)["files"]]}
            )
        if action == "commit":
            return self.commit(repo, match[2], body)
        if action == "resolve" and match[4] in files:
            content = files[match[4]]
            return self.answer(content, X_Repo_Commit=_sha(files), ETag=f'"{_blob(content)}"')
        if action == "tree" and not match[4]:
            entries = [
                {"type": "file", "path": n, "size": len(c), "oid": _blob(c)}
                for n, c in files.items()
            ]
            return self.answer(entries)
        if action in ("", "revision"):
            return self.describe(repo, match[2])
        return self.answer(
            {"error": "No such file"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=_sha(files)
        )

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_any

    def create(self, asked):
        if asked.get("sdk") == "gradio" and not self.server.is_paid:
            return self.answer({"error": "Gradio Spaces require a PRO subscription."}, 402)
        if _key(asked) in self.server.repos:
            return self.answer({"error": "You already created this repo"}, 409)
        private = asked.get("private") or asked.get("visibility") == "private"
        repo = {"private": private, "files": {".gitattributes": b""}, "commits": 0}
        self.server.repos[_key(asked)] = repo | {"sdk": asked.get("sdk")}
        self.answer({"url": f"{self.server.url}/{_key(asked)[1]}"})

    def describe(self, repo, name):
        siblings = [{"rfilename": file, "blobId": _blob(c)} for file, c in repo["files"].items()]
        for sibling, content in zip(siblings, repo["files"].values(), strict=True):
            if sibling["rfilename"].endswith(".safetensors"):
                digest = hashlib.sha256(content).hexdigest()
                sibling["lfs"] = {"sha256": digest, "size": len(content), "pointerSize": 130}
        facts = {"id": name, "sha": _sha(repo["files"]), "private": repo["private"], "tags": []}
        self.answer(
            facts | {key: repo.get(key) for key in ("sdk", "gated")} | {"siblings": siblings}
        )

    def commit(self, repo, name, body):
        if self.server.commit_faults:
            fault = self.server.commit_faults.pop(0)
            if isinstance(fault, dict):
                return self.answer(**fault)
            return None if fault == "drop" else self.answer({"error": "Trouble"}, fault)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repo["files"][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repo["files"][line["value"]["path"]]
        repo["commits"] += 1
        sha = _sha(repo["files"])
        return self.answer(
            {"commitOid": sha, "commitUrl": f"{self.server.url}/{name}/commit/{sha}"}
        )
