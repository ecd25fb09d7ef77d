"""`hf-vit push`: a model repository, and a Space that serves it, each in one commit."""

import hashlib
import os
import shlex
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from hf_vit.console import say
from hf_vit.errors import HfVitError
from hf_vit.weights.card import MODEL_PLACEHOLDER
from hf_vit.weights.folder import MODEL_FILES
from hf_vit.weights.hub import HubTrouble, ask, may_write
from hf_vit.weights.load import NETWORK_ERRORS, Loaded, load_model
from hf_vit.weights.save import copy_model
from hf_vit.weights.space import app_files, space_files, static_files

# From the model to the files that a static Space's page runs.
BrowserModel = Callable[[Loaded], dict[str, bytes]]

STARTER_FILES = {".gitattributes", "README.md"}
STATIC_STARTER_FILES = {"index.html", "style.css"}
PAYMENT_REQUIRED, NOT_FOUND, EXISTS = 402, 404, 409


@dataclass
class Destination:
    repo: str
    space: str | None = None
    public: bool = False
    overwrite: bool = False
    static: bool = False

    def check(self, weights: Path | None = None) -> dict[str, Any]:
        """Refuse now what would be refused later. Returns the repositories that exist."""
        for name in filter(None, (self.repo, self.space)):
            try:
                validate_repo_id(name)
            except HFValidationError:
                raise HfVitError(f"{name!r} is no repository name. Use owner/name.") from None
        if self.static and not self.space:
            raise HfVitError("--static goes with --space REPO.")
        if not get_token():
            raise HfVitError("Pushing needs a token. Run `hf auth login`, or set HF_TOKEN.")
        api = HfApi()
        account: Any = ask(api.whoami)
        self.repo = self.repo if "/" in self.repo else f"{account['name']}/{self.repo}"
        if self.space and "/" not in self.space:
            self.space = f"{account['name']}/{self.space}"
        owners = [account["name"], *(org["name"] for org in account.get("orgs", []))]
        existing = {}
        for kind, name in self._repos().items():
            info: Any = ask(
                partial(api.repo_info, name, repo_type=kind, files_metadata=True), NOT_FOUND
            )
            if info is None and name.partition("/")[0].lower() not in map(str.lower, owners):
                raise HfVitError(f"You cannot create {name}, only under {', '.join(owners)}.")
            if not may_write(account, name, exists=info is not None):
                raise HfVitError(
                    f"That token may not write to {name}. Run `hf auth login` with one that may."
                )
            if info is None:
                continue
            if not info.private and not self.public:
                raise HfVitError(f"{name} is public. Add --public to upload to it all the same.")
            files = {each.rfilename: each for each in info.siblings or ()}
            if kind == "space":
                ours = static_files(self.repo) if info.sdk == "static" else app_files([self.repo])
                is_ours = all(_same_text(files.get(path), text) for path, text in ours.items())
            else:
                is_ours = weights is not None and _same(files.get(weights.name), weights)
            if files.keys() - STARTER_FILES and not (self.overwrite or is_ours):
                raise HfVitError(
                    f"{name} already holds another {kind}, or one that was changed. To replace "
                    "it, use `hf-vit push` with --overwrite."
                )
            existing[kind] = info
        return existing

    def _repos(self) -> dict[str, str]:
        return {"model": self.repo} | ({"space": self.space} if self.space else {})

    def push(
        self, model: str | os.PathLike, browser_model: BrowserModel | None = None
    ) -> dict[str, str]:
        """Returns each repository's address. A Space needs `browser_model`."""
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
                when = "To try again" if error.may_pass else "Once that is put right"
                raise HfVitError(f"{error}\n{when}: {self._command(model)}") from None
        if self.space:
            assert browser_model is not None
            try:
                links["space"] = self._push_space(loaded, existing, browser_model)
            except HfVitError as error:
                raise HfVitError(
                    f"{error}\nThe model is up. For the Space: {self._command(model)}"
                ) from None
        return links

    def _push_space(
        self, loaded: Loaded, existing: dict[str, Any], browser_model: BrowserModel
    ) -> str:
        def is_private(kind: str) -> bool:
            return existing[kind].private if kind in existing else not self.public

        space = existing.get("space")
        is_gated = "model" in existing and existing["model"].gated
        restriction = "private" if is_private("model") else "gated" if is_gated else None
        if not (self.static or (space and space.sdk == "static")):
            try:
                link = self._commit("space", space_files([self.repo]), space, "gradio")
            except HubTrouble as error:
                if error.status != PAYMENT_REQUIRED:
                    raise
                say(f"{error}\nMaking a static Space in its place, which is free.")
                self.static = True
            else:
                if restriction:
                    say(
                        f"{self.repo} is {restriction}, so the Space needs a secret called "
                        f"HF_TOKEN, with a token that may read it. Add it at {link}/settings"
                    )
                return link
        if restriction and not is_private("space"):
            raise HfVitError(
                f"A static Space hands the model to every visitor, and {self.repo} is "
                f"{restriction}. Open it to all on the Hub, or use a private Space."
            )
        files = static_files(self.repo) | browser_model(loaded)
        return self._commit("space", files, space, "static")

    def _commit(
        self, kind: str, files: dict[str, Any], existing: Any, sdk: str | None = None
    ) -> str:
        api, name, created = HfApi(), self._repos()[kind], None
        if existing is None:
            options: dict[str, Any] = {"private": not self.public, "space_sdk": sdk}
            created = ask(partial(api.create_repo, name, repo_type=kind, **options), EXISTS)
        there = {each.rfilename for each in existing.siblings or ()} if existing else set()
        stale = sorted(there & set(MODEL_FILES) - files.keys()) if kind == "model" else []

        def commit() -> None:  # Operations cannot be used twice.
            operations = [CommitOperationAdd(path, content) for path, content in files.items()]
            deletions = [CommitOperationDelete(path) for path in stale]
            api.create_commit(
                name, [*operations, *deletions], commit_message="Upload with hf-vit", repo_type=kind
            )

        try:
            ask(commit)
        except ValueError as error:  # The client raises a plain one for a card that is refused.
            if created:
                _remove_if_empty(api, name, kind)
            if isinstance(error, HubTrouble):
                raise
            raise HubTrouble(" ".join(str(error).split()), 400) from None
        if existing and existing.private and self.public:
            # Its history may hold what was never meant to be seen.
            say(f"{name} was private and stays so. Change that in its settings on the Hub.")
        return f"{api.endpoint}/{'spaces/' if kind == 'space' else ''}{name}"

    def _command(self, model: str | os.PathLike) -> str:
        words = ["hf-vit", "push", os.fspath(model), self.repo]
        words += ["--space", self.space] if self.space else []
        words += ["--static"] * self.static
        return shlex.join(words + ["--public"] * self.public + ["--overwrite"] * self.overwrite)


def _remove_if_empty(api: HfApi, name: str, kind: str) -> None:
    """Only for a repository that this very push has created."""
    with suppress(*NETWORK_ERRORS, ValueError):
        info: Any = api.repo_info(name, repo_type=kind)
        files = {each.rfilename for each in info.siblings or ()}
        if files <= STARTER_FILES | STATIC_STARTER_FILES:
            api.delete_repo(name, repo_type=kind)


def _same(remote: Any, file: Path) -> bool:
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return bool(remote and remote.lfs and remote.lfs.sha256 == digest)


def _same_text(remote: Any, content: bytes) -> bool:
    """The Hub knows a small file by its git hash alone."""
    blob = b"blob %d\0%b" % (len(content), content)
    return bool(remote) and remote.blob_id == hashlib.sha1(blob, usedforsecurity=False).hexdigest()
