"""The files that a command is given. One that cannot be read is named, and stops nothing."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from hf_vit.console import progress, say
from hf_vit.data.files import File, Skipped, images_in
from hf_vit.data.images import UnreadableImage
from hf_vit.data.names import some
from hf_vit.errors import HfVitError
from hf_vit.inference.classifier import Answer, Classifier
from hf_vit.inference.output import check_free

Answers = Iterable[tuple[File, Answer]]  # of the readable files


def stem(file: File) -> str:
    return os.path.splitext(os.path.basename(file.name))[0]


class Inputs:
    def __init__(
        self, classifier: Classifier, paths: Iterable[Path], names: Iterable[str] | None = None
    ) -> None:
        """`names` stand for the paths in the results."""
        self.classifier, self.paths = classifier, list(paths)
        self.files, self.skipped, self.answered = list[File](), list[Skipped](), 0
        self.others = list[Skipped]()  # in folders and zips; they are no images, and no fault
        for path, name in zip(self.paths, names or map(str, self.paths), strict=True):
            files, faults, others = images_in(path, name)
            self.files += files
            self.others += others
            for fault in faults:
                self.skip(UnreadableImage(*fault))
        if self.others:
            say(f"Passed over, as no images: {some([each.file for each in self.others])}")

    def skip(self, error: UnreadableImage) -> None:
        self.skipped.append(Skipped(error.name, error.reason))
        say(f"Skipped {error}")

    def answers(self) -> Iterator[tuple[File, Answer]]:
        outcomes = progress("Classifying", self.classifier.each(self.files), len(self.files))
        for file, (_, outcome) in zip(self.files, outcomes, strict=True):
            if isinstance(outcome, Answer):
                self.answered += 1
                yield file, outcome
            else:
                self.skip(outcome)

    def check_outputs(self, outputs: list[Path], overwrite: bool, *also_read: Path) -> None:
        model_files = self.classifier.folder.iterdir() if self.classifier.folder else ()
        images = {file.path for file in self.files}
        check_free(outputs, [*self.paths, *also_read, *model_files, *images], overwrite)

    def check_table(self, out: Path, overwrite: bool, *also_read: Path) -> None:
        """A mistyped input must not cost the user an earlier table."""
        self.check_outputs([out], overwrite, *also_read)
        absent = [path for path in self.paths if not path.exists()]
        if absent and out.exists():
            raise HfVitError(f"{absent[0]} does not exist, so {out} is left as it is.")

    def require_answers(self, out: Path) -> None:
        if not self.answered:
            raise HfVitError(f"No image could be read, so {out} was not written.")
