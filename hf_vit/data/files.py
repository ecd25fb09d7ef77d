"""Listing the files of a folder or a zip, without unpacking anything into the user's folders."""

import io
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, NamedTuple

from hf_vit.data.images import looks_like_image
from hf_vit.data.names import split_named
from hf_vit.data.own import OWN_OUTPUT, is_own_folder
from hf_vit.errors import HfVitError

MAX_FILES = 20_000_000
MAX_FOLDER_DEPTH = 64
MAX_MEMBER_BYTES = 2**30
# Photos hardly compress, so an archive that grows this much is a bomb or a mistake.
MAX_EXPANSION, EXPANSION_ALLOWANCE = 200, 2**30
HIDDEN = "is a hidden or system file"
INNER_ZIP = "is a zip among images, and is opened only when given by itself"
SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
UNPACKING_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError)


class File(NamedTuple):
    """A file on disk, or a member of the zip at `path`. `name` is its place in the data set."""

    name: str
    path: str
    member: str | None = None

    def stream(self) -> IO[bytes]:
        if self.member is None:
            return open(self.path, "rb")
        status = os.stat(self.path)
        archive = _archive(self.path, status.st_mtime_ns, status.st_size, os.getpid())
        if archive.getinfo(self.member).file_size > MAX_MEMBER_BYTES:
            raise HfVitError(f"unpacks to more than the limit of {MAX_MEMBER_BYTES >> 30} GiB")
        try:
            return io.BytesIO(archive.read(self.member))
        except UNPACKING_ERRORS as error:
            raise HfVitError(f"is damaged in its zip ({error}). Download that again") from None


class Skipped(NamedTuple):
    file: str
    reason: str


@dataclass
class Listing:
    images: list[File] = field(default_factory=list)
    others: list[File] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


@lru_cache(maxsize=128)  # half of the open files that macOS allows
def _archive(path: str, *identity: int) -> zipfile.ZipFile:
    """One handle for each process: forked workers would otherwise share a file position."""
    return zipfile.ZipFile(path)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="hf-vit-")


def scratch_folder() -> str:
    """It goes when the process ends."""
    return _scratch().name


def is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def list_files(path: Path) -> Listing:
    """Every file under a folder or in a zip, in order of name.

    A zip inside is opened when it is named as a split, as Kaggle's are, or when there is no image
    besides. Zips inside those stay shut.
    """
    listing = Listing()
    _sort_into(listing, _walk(str(path), "", (), listing) if path.is_dir() else _members(path, ""))
    if not path.is_dir():
        _leave_out_own_folders(listing)
    _leave_out_slide_data(listing)
    has_images = bool(listing.images)
    folders = {file.name[: file.name.rfind("/") + 1] for file in listing.images}
    others, listing.others = listing.others, []
    for file in others:
        stem = file.name[:-4]
        wanted = is_zip(file.name) and (not has_images or split_named(stem.rpartition("/")[2]))
        # Its unpacked copy often lies beside it.
        if wanted and not any(folder.startswith(f"{stem}/") for folder in folders):
            _sort_into(listing, _members(_on_disk(file), f"{stem}/"))
        else:
            listing.others.append(file)
    listing.images.sort()
    listing.others.sort()
    return listing


def _leave_out_own_folders(listing: Listing) -> None:
    """In a zip. On disk, they are never entered."""
    names = [file.name for file in listing.others] + [each.file for each in listing.skipped]
    own = tuple(
        f"{folder}/"
        for folder, _, name in (each.rpartition("/") for each in names)
        if folder and is_own_folder(folder, [name])
    )
    for files in (listing.images, listing.others) if own else ():
        listing.skipped += [Skipped(f.name, OWN_OUTPUT) for f in files if f.name.startswith(own)]
        files[:] = [file for file in files if not file.name.startswith(own)]


def _leave_out_slide_data(listing: Listing) -> None:
    """An MRXS slide keeps its pixels, and its label's photo, in a folder of its own name."""
    own = tuple(f"{f.name[:-5]}/" for f in listing.images if f.name.lower().endswith(".mrxs"))
    for files in (listing.images, listing.others) if own else ():
        files[:] = [file for file in files if not file.name.startswith(own)]


def _sort_into(listing: Listing, files: Iterator[File]) -> None:
    for count, file in enumerate(files):
        parts = file.name.lower().split("/")
        if count >= MAX_FILES or len(parts) > MAX_FOLDER_DEPTH:
            raise HfVitError(
                f"{file.path}: the limits are {MAX_FILES:,} files and {MAX_FOLDER_DEPTH} levels "
                "of folders. Name a smaller folder."
            )
        if any(part.startswith(".") or part in SYSTEM_NAMES for part in parts):
            listing.skipped.append(Skipped(file.name, HIDDEN))
        else:
            (listing.images if looks_like_image(file) else listing.others).append(file)


def _walk(folder: str, prefix: str, above: tuple[str, ...], listing: Listing) -> Iterator[File]:
    real = os.path.realpath(folder)
    if real in above:
        listing.skipped.append(Skipped(prefix, "is a link to a folder above it"))
        return
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        listing.skipped.append(Skipped(prefix, f"cannot be read: {error.strerror}"))
        return
    if prefix and is_own_folder(os.path.basename(folder), [entry.name for entry in entries]):
        listing.skipped.append(Skipped(prefix, OWN_OUTPUT))
        return
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real), listing)
        elif entry.is_file():
            yield File(prefix + entry.name, entry.path)
        else:
            listing.skipped.append(Skipped(prefix + entry.name, "is a broken link or not a file"))


def _members(path: Path, prefix: str) -> Iterator[File]:
    shown, location = f"{prefix[:-1]}.zip" if prefix else path, str(path)
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
    except zipfile.BadZipFile as error:
        raise HfVitError(f"{shown} is not a whole zip ({error}). Download it again.") from None
    if any(member.flag_bits & 1 for member in members):
        raise HfVitError(f"{shown} has a password. Unpack it and name the folder.")
    unpacked = sum(member.file_size for member in members)
    if unpacked > EXPANSION_ALLOWANCE + MAX_EXPANSION * path.stat().st_size:
        raise HfVitError(
            f"{shown} unpacks to {unpacked / 2**30:.1f} GiB, past the limit of {MAX_EXPANSION} "
            "times its size. If it is genuine, unpack it and name the folder."
        )
    for member in members:
        name = member.filename
        if not member.flag_bits & 0x800:  # macOS writes UTF-8 names without saying so
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        parts = [part for part in name.replace("\\", "/").split("/") if part.strip(".")]
        yield File(prefix + "/".join(parts), location, member.filename)


def _on_disk(file: File) -> Path:
    """A zip in a zip is copied to the temporary folder, as it has to be read out of order."""
    if file.member is None:
        return Path(file.path)
    try:
        with (
            zipfile.ZipFile(file.path) as outer,
            outer.open(file.member) as inner,
            tempfile.NamedTemporaryFile(dir=scratch_folder(), delete=False) as copy,
        ):
            shutil.copyfileobj(inner, copy)
    except UNPACKING_ERRORS as error:
        raise HfVitError(f"{file.path} is damaged ({error}). Download it again.") from None
    return Path(copy.name)


def images_in(path: Path, shown: str) -> tuple[list[File], list[Skipped], list[Skipped]]:
    """The images that an argument stands for, what could not be read, and the other files.

    All are named under `shown`.
    """
    if not path.is_dir() and not (is_zip(path.name) and path.exists()):
        return [File(shown, str(path))], [], []
    try:
        listing = list_files(path)
    except HfVitError as error:
        return [], [Skipped(shown, str(error).removeprefix(str(path)).lstrip(": "))], []
    images = [file._replace(name=os.path.join(shown, file.name)) for file in listing.images]
    unread = (each for each in listing.skipped if each.reason not in (HIDDEN, OWN_OUTPUT))
    faults = [Skipped(os.path.join(shown, name), why) for name, why in unread]
    others = [
        Skipped(os.path.join(shown, name), INNER_ZIP if is_zip(name) else "is not an image")
        for name, *_ in listing.others
    ]
    return images, faults if images else [*faults, Skipped(shown, "holds no images")], others
