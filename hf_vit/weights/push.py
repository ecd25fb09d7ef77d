"""`hf-vit push`: a model repository, and a Space that serves it, each in one commit."""

import hashlib
import os
import shlex
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from hf_vit.console import say
from hf_vit.errors import HfVitError
from hf_vit.weights.card import MODEL_PLACEHOLDER
from hf_vit.weights.folder import MODEL_FILES
from hf_vit.weights.load import NETWORK_ERRORS, load_model
from hf_vit.weights.save import copy_model
from hf_vit.weights.space import space_app, space_files

T = TypeVar("T")

WAITS = (1, 3)  # seconds before each further try
STARTER_FILES = {".gitattributes", "README.md"}


class HubTrouble(HfVitError):
    """A failure after which the same command may succeed."""


def _ask(request: Callable[[], T], absent_is_fine: bool = False) -> T | None:
    """Tries again after trouble that may pass, and turns what remains into one line."""
    for wait in (*WAITS, None):
        try:
            return request()
        except NETWORK_ERRORS as error:
            status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
            if status == 404 and absent_is_fine:
                return None
            if status in (401, 403):
                why = f"refused the token ({status}). Run `hf auth login` with a write token"
            elif status is None:
                why = "cannot be reached, or dropped the connection"
            else:
                why = f"answered {status}" + (", too many requests" if status == 429 else "")
            if wait is None or (status and status != 429 and status < 500):
                raise HubTrouble(f"The Hub {why}.") from None
            say(f"The Hub {why}; trying again.")
            time.sleep(wait)
    return None


@dataclass
class Destination:
    repo: str
    space: str | None = None
    public: bool = False
    overwrite: bool = False

    def check(self, weights: Path | None = None) -> dict[str, Any]:
        """Refuse now what would be refused later. Returns the repositories that exist."""
        for name in filter(None, (self.repo, self.space)):
            try:
                validate_repo_id(name)
            except HFValidationError:
                raise HfVitError(f"{name!r} is no repository name. Use owner/name.") from None
        if not get_token():
            raise HfVitError("Pushing needs a token. Run `hf auth login`, or set HF_TOKEN.")
        api = HfApi()
        account: Any = _ask(api.whoami)
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise HfVitError(
                "That token may only read. Run `hf auth login` with one that may write."
            )
        self.repo = self.repo if "/" in self.repo else f"{account['name']}/{self.repo}"
        if self.space and "/" not in self.space:
            self.space = f"{account['name']}/{self.space}"
        owners = [account["name"], *(org["name"] for org in account.get("orgs", []))]
        existing = {}
        for kind, name in self._repos().items():
            info: Any = _ask(
                partial(api.repo_info, name, repo_type=kind, files_metadata=True), True
            )
            if info is None:
                if name.partition("/")[0].lower() not in map(str.lower, owners):
                    raise HfVitError(f"You cannot create {name}, only under {', '.join(owners)}.")
                continue
            if not info.private and not self.public:
                raise HfVitError(f"{name} is public. Add --public to upload to it all the same.")
            files = {each.rfilename: each for each in info.siblings or ()}
            if kind == "space":
                is_ours = _same_text(files.get("app.py"), space_app([self.repo]).encode())
            else:
                is_ours = weights is not None and _same(files.get(weights.name), weights)
            if files.keys() - STARTER_FILES and not (self.overwrite or is_ours):
                raise HfVitError(
                    f"{name} already holds another {kind}. To replace it, use "
                    "`hf-vit push` with --overwrite."
                )
            existing[kind] = info
        return existing

    def _repos(self) -> dict[str, str]:
        return {"model": self.repo} | ({"space": self.space} if self.space else {})

    def push(self, model: str | os.PathLike) -> dict[str, str]:
        """Returns each repository's address."""
        loaded, links = load_model(model), dict[str, str]()
        if self.public:
            loaded.licence.check_public()
        if self.space:
            loaded.require_head()
        with tempfile.TemporaryDirectory() as temporary:
            # Written anew, so nothing else that lies in the user's folder can leave with it.
            folder = Path(temporary)
            copy_model(loaded, folder)
            try:
                existing = self.check(folder / "model.safetensors")
                files: dict[str, Any] = {file.name: file for file in folder.iterdir()}
                card = files["README.md"].read_bytes()
                files["README.md"] = card.replace(MODEL_PLACEHOLDER.encode(), self.repo.encode())
                links["model"] = self._commit("model", files, existing.get("model"))
            except HubTrouble as error:
                raise HfVitError(f"{error}\nTo try again: {self._command(model)}") from None
        if self.space:
            try:
                links["space"] = self._commit(
                    "space", space_files([self.repo]), existing.get("space")
                )
            except HubTrouble as error:
                raise HfVitError(
                    f"{error}\nThe model is up. For the Space: {self._command(model)}"
                ) from None
            if existing["model"].private if "model" in existing else not self.public:
                say(
                    f"{self.repo} is private, so the Space needs a secret called HF_TOKEN, with a "
                    f"token that may read it. Add it at {links['space']}/settings"
                )
        return links

    def _commit(self, kind: str, files: dict[str, Any], existing: Any) -> str:
        api, name = HfApi(), self._repos()[kind]
        if existing is None:
            sdk = "gradio" if kind == "space" else None
            options: dict[str, Any] = {
                "private": not self.public,
                "space_sdk": sdk,
                "exist_ok": True,
            }
            _ask(partial(api.create_repo, name, repo_type=kind, **options))
        there = {each.rfilename for each in existing.siblings or ()} if existing else set()
        stale = sorted(there & set(MODEL_FILES) - files.keys())

        def commit() -> None:  # Operations cannot be used twice.
            operations = [CommitOperationAdd(path, content) for path, content in files.items()]
            deletions = [CommitOperationDelete(path) for path in stale]
            api.create_commit(
                name, [*operations, *deletions], commit_message="Upload with hf-vit", repo_type=kind
            )

        _ask(commit)
        if existing and existing.private and self.public:
            # Its history may hold what was never meant to be seen.
            say(f"{name} was private and stays so. Change that in its settings on the Hub.")
        return f"{api.endpoint}/{'spaces/' if kind == 'space' else ''}{name}"

    def _command(self, model: str | os.PathLike) -> str:
        words = ["hf-vit", "push", os.fspath(model), self.repo]
        words += ["--space", self.space] if self.space else []
        return shlex.join(words + ["--public"] * self.public + ["--overwrite"] * self.overwrite)


def _same(remote: Any, file: Path) -> bool:
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return bool(remote and remote.lfs and remote.lfs.sha256 == digest)


def _same_text(remote: Any, content: bytes) -> bool:
    """The Hub knows a small file by its git hash alone."""
    blob = b"blob %d\0%b" % (len(content), content)
    return bool(remote) and remote.blob_id == hashlib.sha1(blob, usedforsecurity=False).hexdigest()
