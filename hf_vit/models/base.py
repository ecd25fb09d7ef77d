"""The encoder loop, the pooling, the head and the loss, for every architecture."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPooling, ImageClassifierOutput
from transformers.utils import can_return_tuple

from .config import LAST_BLOCK, BaseConfig, Part
from .fast import slice_size, with_stock_rounding
from .layers import AttentionPool, Context, Footprints, Grid, Residual

# A block's number, its grid, its tokens and their footprints (None before any have merged), to
# fewer tokens and their footprints.
Merge = Callable[[int, Grid, Tensor, Footprints | None], tuple[Tensor, Footprints | None]]
EMBEDDINGS = -1  # as `gradients_from`


class Request(NamedTuple):
    """What a pass through the encoder is to give."""

    parts: Sequence[Part]
    tokens: bool = False  # all of the last block's
    attentions: bool = False
    hidden_states: bool = False
    gradients_from: int | None = None
    merge: Merge | None = None


class Encoded(NamedTuple):
    parts: dict[Part, Tensor]  # each fp32 [batch, width]
    tokens: Tensor  # normalized; only the class tokens, if no others were needed
    hidden_states: tuple[Any, ...] | None = None
    attentions: tuple[Any, ...] | None = None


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

    def get_input_embeddings(self) -> nn.Module | None:
        """The module that turns pixels into patches, where there is one."""
        return getattr(self.base_model, "patch_embed", None)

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
        self.attention_pool: AttentionPool | None = None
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

    def context(self, index: int, grid: Grid) -> Context:
        """What the attention of block `index` needs besides its tokens."""
        return Context(grid)

    def merged_context(self, grid: Grid, footprints: Footprints) -> Context:
        """`context`, once tokens have merged."""
        return Context(grid, footprints.bias)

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
        return len(self.blocks) if owner in ("norm", "attention_pool", "pooler") else 0

    def encode(self, pixels: Tensor, request: Request) -> Encoded:
        """The one pass through the blocks, for [batch, channels, height, width] of any size."""
        if pixels.ndim != 4 or pixels.shape[1] != self.config.num_channels:
            raise ValueError(
                f"pixel_values must be [batch, {self.config.num_channels}, height, width], "
                f"not {list(pixels.shape)}."
            )
        grids = self.grids(*pixels.shape[-2:])
        size = slice_size(pixels, grids[0].tokens * self.config.block_widths[0])
        if size is None or self.training or request.attentions or request.hidden_states:
            return self._run_blocks(pixels, grids, request)
        slices = [self._run_blocks(each, grids, request) for each in pixels.split(size)]
        parts = {part: torch.cat([each.parts[part] for each in slices]) for part in request.parts}
        return Encoded(parts, torch.cat([each.tokens for each in slices]))

    def _run_blocks(self, pixels: Tensor, grids: list[Grid], request: Request) -> Encoded:
        tokens = F.dropout(self.embed(pixels, grids[0]), self.config.dropout, self.training)
        if request.gradients_from == EMBEDDINGS:
            tokens = tokens.detach().requires_grad_()
        hidden_states, attentions = [tokens], []
        parts: dict[Part, Tensor] = {}
        footprints = None
        last_parts = [part for part in request.parts if part.block == LAST_BLOCK]
        reads_patches = any(part.pooling != "class" for part in last_parts)
        needs_all = reads_patches or request.tokens or request.attentions or request.hidden_states
        for index, (block, grid) in enumerate(zip(self.blocks, grids, strict=True)):
            if index and grid != grids[index - 1]:
                tokens = self.regrid(index, tokens, grids[index - 1])
            if request.merge is not None:
                tokens, footprints = request.merge(index, grid, tokens, footprints)
            if footprints is None:
                context = self.context(index, grid)
            else:
                context = self.merged_context(grid, footprints)
            class_only = index == len(grids) - 1 and not needs_all
            tokens, weights = block(tokens, context, request.attentions, class_only)
            if index == request.gradients_from:
                tokens = tokens.detach().requires_grad_()
            attentions.append(weights)
            if request.hidden_states:
                hidden_states.append(tokens)
            if wanted := [part for part in request.parts if part.block == index]:
                normalized = F.layer_norm(tokens, tokens.shape[-1:])
                for part in wanted:
                    parts[part] = self._pool(part, normalized, grid, footprints)
        tokens = self.norm(tokens)
        for part in last_parts:
            parts[part] = self._pool(part, tokens, grids[-1], footprints)
        return Encoded(
            parts,
            tokens,
            tuple(hidden_states) if request.hidden_states else None,
            tuple(attentions) if request.attentions else None,
        )

    def _pool(
        self, part: Part, tokens: Tensor, grid: Grid, footprints: Footprints | None
    ) -> Tensor:
        if part.pooling == "class":
            return grid.split(tokens).classes.float().mean(1)
        if part.pooling == "attention":
            assert self.attention_pool is not None
            bias = None if footprints is None else footprints.bias.to(tokens.dtype)
            return self.attention_pool(tokens, bias)[0].float()
        weighted = tokens.float() if footprints is None else tokens * footprints.sizes
        return grid.split(weighted).patches.sum(1) / grid.patches

    def pooled(self, encoded: Encoded) -> Tensor:
        """What the head reads: the config's read-out, side by side."""
        features = torch.cat([encoded.parts[part] for part in self.config.read_out], dim=1)
        if self.pooler is not None:
            features = self.pooler(features.to(encoded.tokens.dtype)).tanh()
        return features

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
            gradients_from: Start the autograd graph at this block's output, even if frozen; at
                EMBEDDINGS, before the first.
            merge: Called before each block to shorten the tokens, if `can_merge`.
        """
        config = self.config
        request = Request(
            config.read_out,
            tokens=not pooled_only,
            attentions=config.output_attentions if output_attentions is None else output_attentions,
            hidden_states=(
                config.output_hidden_states
                if output_hidden_states is None
                else output_hidden_states
            ),
            gradients_from=gradients_from,
            merge=merge,
        )
        if config.stock_rounding and not pooled_only:
            encoded = with_stock_rounding(lambda: self.encode(pixel_values, request))
        else:
            encoded = self.encode(pixel_values, request)
        features = self.pooled(encoded)
        return BaseModelOutputWithPooling(
            last_hidden_state=encoded.tokens,
            pooler_output=features if pooled_only else features.to(encoded.tokens.dtype),
            hidden_states=encoded.hidden_states,
            attentions=encoded.attentions,
        )


def _loss(logits: Tensor, labels: Tensor, problem_type: str | None) -> Tensor:
    """As in transformers, a config with no `problem_type` leaves it to the labels."""
    logits = logits.float()
    if problem_type is None:
        if logits.shape[-1] == 1:
            problem_type = "regression"
        elif labels.dtype in (torch.long, torch.int):
            problem_type = "single_label_classification"
    if problem_type == "regression":
        return F.mse_loss(logits, labels.float().view_as(logits))
    if problem_type == "single_label_classification":
        return F.cross_entropy(
            logits, labels if labels.is_floating_point() else labels.view(-1).long()
        )
    return F.binary_cross_entropy_with_logits(logits, labels.float().view_as(logits))


class ImageClassifier(BaseModel):
    """An encoder with a linear head."""

    encoder_class: ClassVar[Any]

    def __init__(self, config: BaseConfig) -> None:
        super().__init__(config)
        self.encoder: Encoder = self.encoder_class(config)
        self.head = nn.Linear(config.pooled_size, config.num_labels)
        self.post_init()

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
            loss = _loss(logits, labels, self.config.problem_type)
        return ImageClassifierOutput(loss, logits, encoded.hidden_states, encoded.attentions)
