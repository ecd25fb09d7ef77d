"""The encoder loop, the pooling, the head and the loss, for every architecture."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPooling, ImageClassifierOutput
from transformers.utils import can_return_tuple

from .config import BaseConfig
from .fast import slice_size, with_stock_rounding
from .layers import Grid, Residual

# A block's number, its tokens and the patches in each (None while all have one), to fewer of both.
Merge = Callable[[int, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]


class BaseModel(PreTrainedModel):
    config_class: Any = BaseConfig
    base_model_prefix = "encoder"
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    # The loss is a mean over the batch, so the Trainer must scale it when it accumulates.
    accepts_loss_kwargs = False

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.LayerNorm | nn.BatchNorm2d):
            super()._init_weights(module)
            return
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, Residual):
                init.constant_(parameter, self.config.layer_scale)
            elif name == "bias":
                init.zeros_(parameter)
            else:
                init.normal_(parameter, std=0.02)


class Encoder(BaseModel):
    """Pixels to tokens. An architecture supplies its blocks, `grids` and `embed`."""

    # Whether the blocks do without the grid, so that tokens may be merged.
    can_merge = False
    # Whether what the weights learn at one image size holds at another.
    bears_resizing = False

    def __init__(self, config: BaseConfig, blocks: Sequence[nn.Module]) -> None:
        super().__init__(config)
        self.blocks: Any = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(config.block_widths[-1], config.layer_norm_eps)
        size = config.pooled_size
        self.pooler = nn.Linear(size, size) if config.tanh_pooler else None

    def grids(self, height: int, width: int) -> list[Grid]:
        """How each block's tokens lie on an image of this size."""
        raise NotImplementedError

    def embed(self, pixels: Tensor, grid: Grid) -> Tensor:
        """The first block's input."""
        raise NotImplementedError

    def regrid(self, index: int, tokens: Tensor, grid: Grid) -> Tensor:
        """Carry tokens from `grid` to the coarser one of block `index`."""
        raise NotImplementedError

    def context(self, index: int, grid: Grid) -> Any:
        """What the attention of block `index` needs besides its tokens."""
        return None

    def groups(self, index: int, grid: Grid) -> Tensor:
        """A number for each token of block `index`. Only tokens with the same number meet."""
        return torch.zeros(grid.tokens, dtype=torch.long)

    def shrunk(self, scale: float) -> "Encoder":
        """The same weights, arranged for images of `scale` times the side they were trained at."""
        return self

    def depth_of(self, parameter: str) -> int:
        """The number of the block, from 1, that a parameter serves. Embeddings have 0."""
        owner, _, rest = parameter.partition(".")
        index = rest.partition(".")[0]
        if index.isdigit():
            return int(index) + 1
        return len(self.blocks) if owner in ("norm", "pooler") else 0

    def _pool(self, tokens: Tensor, grid: Grid, sizes: Tensor | None) -> list[Tensor]:
        def mean() -> Tensor:
            patches = (tokens.float() if sizes is None else tokens * sizes)[:, grid.prefix :]
            return patches.sum(1) / (grid.tokens - grid.prefix)

        return [
            tokens[:, : grid.prefix].float().mean(1) if part == "class" else mean()
            for part in self.config.pooling.split("+")
        ]

    def _encode(
        self,
        pixels: Tensor,
        grids: list[Grid],
        pooled_only: bool,
        merge: Merge | None,
        attentions: bool = False,
        states: bool = False,
        gradients_from: int | None = None,
    ) -> dict[str, Any]:
        tokens = F.dropout(self.embed(pixels, grids[0]), self.config.dropout, self.training)
        if gradients_from == -1:
            tokens = tokens.detach().requires_grad_()
        hidden_states, all_weights, pooled = [tokens], [], []
        sizes = None
        skips = pooled_only and self.config.pooling == "class" and not (attentions or states)
        for index, (block, grid) in enumerate(zip(self.blocks, grids, strict=True)):
            if index and grid != grids[index - 1]:
                tokens = self.regrid(index, tokens, grids[index - 1])
            first_only = skips and index == len(grids) - 1
            if merge is not None:
                tokens, sizes = merge(index, tokens, sizes)
            # A token that stands for n patches draws attention as n keys would.
            context = self.context(index, grid) if sizes is None else sizes.log().mT[:, None]
            tokens, weights = block(tokens, context, attentions, first_only)
            if index == gradients_from:
                tokens = tokens.detach().requires_grad_()
            all_weights.append(weights)
            if states:
                hidden_states.append(tokens)
            if index in self.config.extra_pooled_blocks:
                pooled += self._pool(F.layer_norm(tokens, tokens.shape[-1:]), grid, sizes)
        tokens = self.norm(tokens)
        features = torch.cat(pooled + self._pool(tokens, grids[-1], sizes), dim=1)
        if self.pooler is not None:
            features = self.pooler(features.to(tokens.dtype)).tanh()
        return {
            "last_hidden_state": tokens,
            "pooler_output": features if pooled_only else features.to(tokens.dtype),
            "hidden_states": tuple(hidden_states) if states else None,
            "attentions": tuple(all_weights) if attentions else None,
        }

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        pooled_only: bool = False,
        gradients_from: int | None = None,
        merge: Merge | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """
        Args:
            pixel_values: [batch, channels, height, width], of any height and width.
            output_attentions: Return each block's attention weights.
            output_hidden_states: Return the embeddings and each block's output.
            pooled_only: Skip work that `pooler_output` does not depend on, and leave it in fp32.
            gradients_from: Start the autograd graph at this block's output, even if frozen; at -1,
                the embeddings.
            merge: Called before each block to shorten the tokens, if `can_merge`.
        """
        if pixel_values.ndim != 4 or pixel_values.shape[1] != self.config.num_channels:
            raise ValueError(
                f"pixel_values must be [batch, {self.config.num_channels}, height, width], "
                f"not {list(pixel_values.shape)}."
            )
        attentions, states = output_attentions, output_hidden_states
        attentions = self.config.output_attentions if attentions is None else attentions
        states = self.config.output_hidden_states if states is None else states
        grids = self.grids(*pixel_values.shape[-2:])
        size = slice_size(pixel_values, grids[0].tokens * self.config.block_widths[0])

        def run() -> dict[str, Any]:
            if size is None or self.training or attentions or states:
                return self._encode(
                    pixel_values, grids, pooled_only, merge, attentions, states, gradients_from
                )
            slices = pixel_values.split(size)
            parts = [self._encode(part, grids, pooled_only, merge) for part in slices]
            names = ("last_hidden_state", "pooler_output")
            return {name: torch.cat([part[name] for part in parts]) for name in names}

        stock = self.config.stock_rounding and not pooled_only
        return BaseModelOutputWithPooling(**(with_stock_rounding(run) if stock else run()))


def classification_loss(
    logits: Tensor, labels: Tensor, multi_label: bool, weights: Tensor | None = None
) -> Tensor:
    """The mean loss. Single labels are class ids or, as under mixup, distributions.

    `weights` has one entry for each image.
    """
    if multi_label:
        losses = F.binary_cross_entropy_with_logits(
            logits.float(), labels.float().view_as(logits), reduction="none"
        ).mean(-1)
    else:
        losses = F.cross_entropy(logits.float(), labels, reduction="none")
    return (losses if weights is None else losses * weights).mean()


class ImageClassifier(BaseModel):
    """An encoder with a linear head."""

    encoder_class: ClassVar[Any]

    def __init__(self, config: BaseConfig) -> None:
        super().__init__(config)
        self.encoder: Encoder = self.encoder_class(config)
        self.head = nn.Linear(config.pooled_size, config.num_labels)
        self.post_init()

    @property
    def multi_label(self) -> bool:
        """A lone logit is a yes or no of its own, as `pipeline` reads it."""
        config = self.config
        return config.problem_type == "multi_label_classification" or config.num_labels == 1

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        gradients_from: int | None = None,
        **kwargs: Any,
    ) -> ImageClassifierOutput:
        encoded = self.encoder(
            pixel_values,
            output_attentions,
            output_hidden_states,
            pooled_only=True,
            gradients_from=gradients_from,
            return_dict=True,
        )
        # Rounding the logits to half precision would cost calibration and save no time.
        device = pixel_values.device.type
        with torch.autocast("cpu" if device == "meta" else device, enabled=False):
            logits = self.head(encoded.pooler_output.to(self.head.weight.dtype))
        loss: Any = None
        if labels is not None:
            loss = classification_loss(logits, labels, self.multi_label)
        return ImageClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)
