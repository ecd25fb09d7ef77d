"""Which features training keeps of each image, and finding them again beside a model."""

from typing import NamedTuple

from hf_vit.features.runtime import Runtime
from hf_vit.features.store import FeatureStore
from hf_vit.models.base import Encoder
from hf_vit.models.config import Part, read_out
from hf_vit.weights.folder import features_folder
from hf_vit.weights.load import Loaded


class ReadOut(NamedTuple):
    """What a head reads, as the fields of a config."""

    pooling: str
    extra_pooled_blocks: list[int]

    @property
    def parts(self) -> list[Part]:
        return read_out(*self)


def candidate_read_outs(encoder: Encoder) -> list[ReadOut]:
    """From least to most.

    Earlier blocks tell textures apart, as in tissue or materials, but mislead when a class has
    only a few examples.
    """
    depth = len(encoder.blocks)
    every_sixth = sorted({depth * sixth // 6 - 1 for sixth in range(1, 6)} - {-1})
    poolings = [each for each in encoder.config.poolings if each != "mean"] or ["mean"]
    candidates = [ReadOut(pooling, []) for pooling in poolings]
    for blocks in (every_sixth[-2:], every_sixth):
        if blocks and ReadOut(poolings[-1], blocks) not in candidates:
            candidates.append(ReadOut(poolings[-1], blocks))
    return candidates


def stored_parts(encoder: Encoder) -> list[Part]:
    """Every part that a head might read."""
    return sorted({*candidate_read_outs(encoder)[-1].parts, *encoder.config.read_out})


def kept_features(loaded: Loaded, runtime: Runtime) -> FeatureStore | None:
    """For reading. It is empty unless the model was trained with this `runtime`, and is in fp32."""
    if not (loaded.is_ours and loaded.folder):
        return None
    folder, parts = features_folder(loaded.folder), stored_parts(loaded.encoder)
    return FeatureStore(
        folder, loaded.encoder, parts, loaded.preprocessing, runtime, read_only=True
    )
