"""An encoder as a transformers backbone, for stock detection and segmentation heads."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.backbone_utils import BackboneMixin
from transformers.modeling_outputs import BackboneOutput
from transformers.utils import can_return_tuple

from .base import BaseModel, Encoder
from .config import PatchConfig


class Backbone(BackboneMixin, BaseModel):
    encoder_class: ClassVar[Any]
    # A new LayerNorm for each map, as stock Swin has; or else the encoder's last, as DINOv2 has.
    own_norms = False
    _keys_to_ignore_on_load_unexpected = [r"^head\."]  # noqa: RUF012

    def __init__(self, config: PatchConfig) -> None:
        super().__init__(config)
        self.encoder: Encoder = self.encoder_class(config)
        self.num_features = [config.block_widths[index] for index in (0, *config.stage_ends)]
        stages = zip(self.out_features, self.channels, strict=True) if self.own_norms else ()
        self.norms = nn.ModuleDict({stage: nn.LayerNorm(width) for stage, width in stages})
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> BackboneOutput:
        encoded = self.encoder(pixel_values, output_attentions, True, return_dict=True)
        grids, maps = self.encoder.grids(*pixel_values.shape[-2:]), []
        for stage, block in zip(self.stage_names, (-1, *self.config.stage_ends), strict=True):
            if stage in self.out_features:
                grid = grids[max(0, block)]
                norm = self.norms[stage] if self.own_norms else self.encoder.norm
                cells = norm(grid.split(encoded.hidden_states[block + 1]).patches)
                maps.append(cells.mT.unflatten(2, grid.shape).contiguous())
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        states = encoded.hidden_states if output_hidden_states else None
        return BackboneOutput(tuple(maps), states, encoded.attentions)
