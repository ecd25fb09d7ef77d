"""The settings that every architecture shares."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, get_args

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig
from transformers.backbone_utils import BackboneConfigMixin

if TYPE_CHECKING:
    # `save_pretrained` copies every file named in an import, and the processor's config needs this.
    from .processor import ViTImageProcessor  # noqa: F401

FORMAT_VERSION = 2
LAST_BLOCK = -1


class Part(NamedTuple):
    """One vector that sums an image up. A head reads several side by side: its read-out."""

    block: int  # counted from 0, or LAST_BLOCK for the encoder's normalized output
    pooling: str  # "class" token, "mean" patch token, or the output of "attention" pooling


def read_out(pooling: str, extra_pooled_blocks: Iterable[int]) -> list[Part]:
    """Attention pooling has learnt to read the last block alone, so earlier ones do without it."""
    kinds = pooling.split("+")
    earlier_kinds = [kind for kind in kinds if kind != "attention"] or ["mean"]
    earlier = [Part(block, kind) for block in sorted(extra_pooled_blocks) for kind in earlier_kinds]
    return earlier + [Part(LAST_BLOCK, kind) for kind in kinds]


@strict
class BaseConfig(PreTrainedConfig):
    """
    Args:
        image_size: The side that learned positions are stored for. Any other size works too.
        activation: In the MLPs. With "swiglu", `mlp_ratio` is the width of each of two halves.
        layer_scale: Starting value of a learned gain on each residual branch; None for no gain.
        drop_path_rate: Stochastic depth of the last block. It rises linearly from zero.
        pooling: What the head reads: the class token, the mean patch token, or both. Several
            class tokens are averaged.
        extra_pooled_blocks: Earlier blocks, counted from 0, whose output the head reads as well.
        tanh_pooler: Pass the pooled features through a dense layer and tanh, as the first ViTs did.
        stock_rounding: Compute the bare encoder's fp32 tokens with PyTorch's default kernels, for
            weights that amplify a faster kernel's different rounding past 1e-4, as DINOv2's do.
        partly_new: Some modules still have their random starting weights.
        bag_pooling, bag_sharpness: For a model that learnt from one label for many tiles: how
            those tiles' logits make one answer. The model itself gives a tile's logits.
    """

    _auto_class = "AutoConfig"
    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    format_version: int = FORMAT_VERSION
    image_size: int = 224
    num_channels: int = 3
    mlp_ratio: float | int = 4.0
    activation: Literal["gelu", "gelu_tanh", "quick_gelu", "swiglu"] = "gelu"
    qkv_bias: bool = True
    layer_norm_eps: float = 1e-6
    layer_scale: float | int | None = None
    dropout: float | int = 0.0
    attention_dropout: float | int = 0.0
    drop_path_rate: float | int = 0.0
    pooling: Literal["class", "mean", "class+mean"] = "class"
    extra_pooled_blocks: list[int] | tuple[int, ...] = ()
    tanh_pooler: bool = False
    stock_rounding: bool = False
    partly_new: bool = False
    bag_pooling: Literal["mean", "max", "attention"] | None = None
    bag_sharpness: float | int = 0.0

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"This model has format version {self.format_version}, and this hf-vit reads up "
                f"to version {FORMAT_VERSION}. Upgrade hf-vit."
            )
        self.format_version = FORMAT_VERSION  # Each field added since has its old value as default.
        super().__post_init__(**kwargs)
        # transformers would write only the entry of the object being saved.
        module = type(self).__module__.rpartition(".")[2]
        stem = f"{module}.{type(self).__name__.removesuffix('Config')}"
        self.auto_map = {
            "AutoConfig": f"{stem}Config",
            "AutoModel": f"{stem}Model",
            "AutoModelForImageClassification": f"{stem}ForImageClassification",
        }

    @classmethod
    def from_preset(cls, name: str, **changes: Any) -> Self:
        """One of the published sizes, such as "B", with any field changed."""
        for preset, fields in cls.presets.items():
            if preset.lower() == name.lower():
                return cls(**{**fields, **changes})
        raise ValueError(f"Unknown preset {name!r}. Choose from {', '.join(cls.presets)}.")

    @property
    def block_widths(self) -> list[int]:
        """The width of the tokens in each block."""
        raise NotImplementedError

    @property
    def poolings(self) -> tuple[str, ...]:
        """The values that `pooling` may have in this architecture."""
        return get_args(self.__dataclass_fields__["pooling"].type)

    @property
    def read_out(self) -> list[Part]:
        """What `pooler_output` is made of, in order."""
        return read_out(self.pooling, self.extra_pooled_blocks)

    @property
    def pooled_size(self) -> int:
        """The width of `pooler_output`."""
        return sum(self.block_widths[part.block] for part in self.read_out)


@strict
class PatchConfig(BackboneConfigMixin, BaseConfig):
    """For the architectures that cut the image into patches. They serve as backbones too.

    Args:
        conv_stem: Makes a hybrid. For each of these widths, two 3×3 convolutions halve the image,
            before the patch projection takes what is left of each patch.
        out_features, out_indices: A backbone's maps, of "stem", "stage1", "stage2" and so on.
    """

    patch_size: int = 16
    conv_stem: list[int] | tuple[int, ...] = ()

    def __post_init__(self, **kwargs: Any) -> None:
        features, indices = kwargs.pop("out_features", None), kwargs.pop("out_indices", None)
        super().__post_init__(**kwargs)
        self.stage_names = ["stem", *(f"stage{n + 1}" for n in range(len(self.stage_ends)))]
        self.set_output_features_output_indices(features, indices)
        stem = self.auto_map["AutoModel"].removesuffix("Model")
        self.auto_map["AutoBackbone"] = f"{stem}Backbone"

    @property
    def stage_ends(self) -> list[int]:
        """The last block of each stage."""
        return list(range(len(self.block_widths)))
