"""A head that starts from the classes' names, and learns only a correction from the images."""

from typing import Any

import torch

from hf_vit.console import progress
from hf_vit.features.matrix import Matrix
from hf_vit.heads.calibration import fit_temperature
from hf_vit.heads.linear_probe import Head, LogisticProbe
from hf_vit.heads.selection import Selection, cross_validate
from hf_vit.heads.task import Targets

STRENGTHS, STRENGTH_UNCHECKED = (1e-1, 1e-2, 1e-3, 1e-4), 3e-2


def probe_from_names(
    directions: torch.Tensor, features: Matrix, targets: Targets, folds: torch.Tensor, device: Any
) -> Selection:
    """`directions` [classes, width] are the names' places among the features."""
    images = features[:].float()
    # The base compares by cosine, which is not linear, but the features' lengths hardly differ.
    weight = directions / (images @ directions.T).std()
    by_name = Head(weight, torch.zeros(len(weight)))
    # No image has had a say in that head, so all can tell how far to trust it. Names that mean
    # nothing, such as numbers, get a factor near zero.
    by_name = by_name.scaled(fit_temperature(by_name(images), targets).factor)
    with progress("Fitting the head", unit="step") as bar:
        probe = LogisticProbe(images, targets, device, bar.update)
        probe.start_from(by_name, images)
        if (folds >= 0).any():
            return cross_validate(probe, STRENGTHS, folds)
    return Selection.unchecked(probe, STRENGTH_UNCHECKED)
