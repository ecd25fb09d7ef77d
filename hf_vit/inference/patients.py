"""One answer for each folder of tiles or of slides, from a model that was trained on bags."""

import os
from collections import defaultdict
from collections.abc import Iterator

from hf_vit.console import progress, say
from hf_vit.data.examples import Source
from hf_vit.data.files import File
from hf_vit.data.images import UnreadableImage
from hf_vit.data.own import is_own_picture
from hf_vit.data.slides.formats import are_slides, is_slide
from hf_vit.data.slides.reading import one_file_a_slide
from hf_vit.inference.bags import answer_bag
from hf_vit.inference.classifier import Classifier
from hf_vit.inference.inputs import Answers, Inputs
from hf_vit.inference.tiles import cut_to_scale


def _tiles(classifier: Classifier, files: list[File], mpp: float | None) -> Iterator[Source]:
    if not are_slides(files):
        yield from (file for file in files if not is_own_picture(file))
        return
    for file in one_file_a_slide(list(filter(is_slide, files))):
        picture, side, tiling = cut_to_scale(classifier, file, mpp=mpp)
        say(f"{file.name}: {len(tiling.boxes):,} tiles of {side.pixels:,} px: {side.reason}.")
        yield from tiling.tiles(picture)


def folder_answers(inputs: Inputs, mpp: float | None) -> Answers:
    classifier, by_folder = inputs.classifier, defaultdict(list)
    for file in inputs.files:
        by_folder[os.path.dirname(file.name) or "."].append(file)
    for folder, files in progress("Classifying", by_folder.items(), len(by_folder), "bag"):
        try:
            answer = answer_bag(classifier, _tiles(classifier, files, mpp)).answer
        except UnreadableImage as error:
            inputs.skip(UnreadableImage(folder, f"gets no answer, as {error.name} {error.reason}"))
            continue
        inputs.answered += 1
        yield File(folder, folder), answer
