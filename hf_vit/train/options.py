"""hf-vit's own training options. Each is a flag, a recipe key and an argument of `finetune`."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from hf_vit.data.examples import VALIDATION_SHARE, DataOptions, option

# The config fields that pretrained weights leave free, and those that a new Linformer adds.
FREE_FIELDS = {"dropout", "attention_dropout", "drop_path_rate", "shift_windows"}
SHORTENING_FIELDS = ("k", "sharing")
# The settings that a recipe may give as a range.
RANGED = (
    "learning_rate",
    "layer_decay",
    "min_crop",
    "colour_jitter",
    "change_kept",
    "starting_head",
)
# In the order that they run in.
STAGES = ("probe", "stop-if-enough", "tune", "blend", "refit", "keep-better")


@dataclass(frozen=True)
class Options(DataOptions):
    model: str = option("auto", "auto, vit, swin, linformer, vt, a model folder or a Hub id")
    effort: Literal["fast", "balanced", "full"] = option("balanced", "fast, balanced or full")
    stages: tuple[str, ...] = option(("probe",), f"in place of the effort's: {', '.join(STAGES)}")
    minutes: float | None = option(None, "a time budget, which tuning fills", gt=0, le=100_000)
    trial: bool | None = option(None, "try larger bases and pictures; by default on a GPU")
    pretrained: bool = option(True, "false starts from random weights")
    preset: str | None = option(None, "size of a new model, such as Ti, S or B")
    image_size: int | None = option(None, "side of the model's input, in pixels", ge=8, le=4096)
    image_scale: float | None = option(
        None, "that side, as a share of the base model's", gt=0, le=8
    )
    pretrained_scale: float = option(
        1.0, "that share by default, for a base that hf-vit has not trained", gt=0, le=8
    )
    early_scale: float = option(1.0, "share of that side for the first half of tuning", gt=0, le=1)
    late_scale: float = option(1.0, "and for the second half", gt=0, le=1)
    keep_classes: bool = option(True, "false drops the classes of a model that is continued")
    seed: int = option(0, "for splits, shuffling, augmentation and new weights", ge=0, lt=2**32)
    validation_share: float = option(
        VALIDATION_SHARE, "held out when the data has no validation split", gt=0, le=0.5
    )
    folds: int = option(5, "of the cross-validation that checks the head", ge=2, le=20)
    specificity: float = option(
        0.9, "at which the report gives each class's sensitivity", gt=0, lt=1
    )
    balance_classes: bool = option(False, "weigh every class the same, however few its images")
    flips: Literal["auto", "none", "mirror", "all"] = option(
        "auto",
        "none, mirror, or all flips and quarter turns; by default those that change no class",
    )
    min_crop: float = option(0.5, "smallest share of a picture that a crop keeps", gt=0, le=1)
    colour_jitter: float = option(0.1, "largest change in brightness, contrast, colour", ge=0, lt=1)
    trivial_augment: bool = option(False, "add TrivialAugment")
    mixup: float = option(0.0, "mixup's alpha; 0 for none", ge=0)
    muon: bool = option(False, "optimize the weight matrices with Muon in place of AdamW")
    tuned_share: float = option(1.0, "share of the blocks that are tuned, from the top", ge=0, le=1)
    parameter_limit: int | None = option(None, "fewer blocks, if they have more weights", ge=1)
    head_rate: float = option(1.0, "learning rate of the head relative to the top block", gt=0)
    starting_head: float = option(
        0.5, "factor on the fitted head as tuning starts; at 1 it pulls the features apart", ge=0
    )
    change_kept: float = option(0.7, "share of tuning's change that `blend` keeps", ge=0, le=1)
    usual_epochs: float = option(
        3.0, "without --epochs, at 224 px; smaller pictures get more", gt=0
    )
    patience: int | None = option(2, "of those epochs with no gain, before tuning winds down", ge=1)
    layer_decay: float = option(1.0, "learning rate of a block relative to the next", gt=0, le=1)
    epoch_decay: float | None = option(None, "step the rate by this each epoch", gt=0, le=1)
    step_limit: int | None = option(None, "tuning is shortened to this many steps", ge=1)
    lora_rank: int | None = option(None, "tune LoRA adapters of this rank, merged on save", ge=1)
    distill_steps: int | None = option(None, "steps that turn a ViT into a Linformer", ge=0)
    device: str | None = option(None, "cpu, cuda or mps; by default a GPU if there is one")
    dtype: str | None = option(None, "float32, bfloat16 or float16; by default the fastest")

    # Checked fields of TrainingArguments and of the model's config.
    trainer: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)

    # Until `at` has chosen within them, the settings hold their ranges' first ends.
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)

    def at(self, place: float) -> Self:
        """With each range's value at this place, from 0 to 1."""
        chosen: dict[str, Any] = {
            name: float(f"{first + place * (second - first):.3g}")
            for name, (first, second) in self.ranges.items()
        }
        rate = {"learning_rate": chosen.pop("learning_rate")} if "learning_rate" in chosen else {}
        return replace(self, **chosen, trainer=self.trainer | rate, ranges={})

    @property
    def base(self) -> str:
        """What to load first. A trial may then replace `auto`."""
        return "vit" if self.model == "auto" else self.model

    @property
    def converts(self) -> bool:
        """Nobody publishes a pretrained Linformer, so it is made from a ViT."""
        return self.pretrained and self.model == "linformer"
