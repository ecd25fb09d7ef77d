"""From an effort, a recipe and flags, in rising order of precedence, to checked options."""

import dataclasses
import difflib
import json
import math
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import pydantic
import yaml

from hf_vit.errors import HfVitError
from hf_vit.models import ARCHITECTURES
from hf_vit.train.options import FREE_FIELDS, RANGED, STAGES, Options

RECIPES = Path(__file__).with_name("recipes")
MAX_RECIPE_BYTES, MAX_NESTING = 100_000, 5
SHORT_NAMES = {
    "epochs": "num_train_epochs",
    "batch_size": "per_device_train_batch_size",
    "lr": "learning_rate",
    "depth": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
}
# Fields of TrainingArguments that hf-vit has to set itself, and what to use in their place.
MANAGED = {
    "output_dir": "--out",
    "push_to_hub": "--push, which uploads no pickles",
    "resume_from_checkpoint": "the same command again, which resumes by itself",
    "remove_unused_columns": "nothing: it is always off",
    "label_names": "--label-column",
}
# With nothing to start from, there is no head to fit first and no size to work up to.
FROM_RANDOM_WEIGHTS = {"stages": ["tune"], "early_scale": 1}
TUNING_OPTIONS = (
    *("flips", "min_crop", "colour_jitter", "trivial_augment", "mixup", "muon", "tuned_share"),
    *("layer_decay", "epoch_decay", "lora_rank", "early_scale", "late_scale", "step_limit"),
    *("parameter_limit", "head_rate", "starting_head", "change_kept", "usual_epochs"),
    *("trial", "patience"),
)
_OWN = {field.name: field for field in dataclasses.fields(Options) if field.metadata}


def _parse(text: str, where: str) -> Any:
    """YAML whose every value stays text until its field's type is known: `no` may be a word."""
    try:
        depth = 0
        for event in yaml.parse(text):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING or isinstance(event, yaml.AliasEvent):
                raise HfVitError(
                    f"{where}: aliases, and more than {MAX_NESTING} levels, are refused."
                )
        return _plain(yaml.compose(text, yaml.BaseLoader), where)
    except yaml.YAMLError as error:
        raise HfVitError(f"{where} is not valid YAML: {' '.join(str(error).split())}") from None


def _plain(node: Any, where: str) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, where) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return node and node.value
    keys = [_key(str(key.value)) for key, _ in node.value]
    if twice := next((key for n, key in enumerate(keys) if key in keys[:n]), None):
        raise HfVitError(f"{where} sets {twice} twice. Keep one.")
    return {str(key.value): _plain(value, where) for key, value in node.value}


def _key(name: str) -> str:
    key = re.sub(r"[\s-]+", "_", name.strip(" -").lower())
    return SHORT_NAMES.get(key, key)


def read_recipe(name: str | os.PathLike) -> dict[str, Any]:
    built_in = {file.stem: file for file in RECIPES.glob("*.yaml")}
    file = Path(name) if os.path.isfile(name) else built_in.get(str(name))
    if file is None:
        raise HfVitError(f"--recipe {name} is no file, nor one of {', '.join(sorted(built_in))}.")
    if file.stat().st_size > MAX_RECIPE_BYTES:
        raise HfVitError(f"{name} is larger than the limit of {MAX_RECIPE_BYTES:,} bytes.")
    try:
        recipe = _parse(file.read_text(encoding="utf-8-sig"), str(name)) or {}
    except UnicodeDecodeError:
        raise HfVitError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(recipe, dict):
        raise HfVitError(f"{name} must have lines such as `learning_rate: 1e-4`.")
    return recipe


def _flatten(settings: Mapping[str, Any], architecture: str | None) -> dict[str, Any]:
    """A section named for an architecture counts for that architecture alone."""
    flat = {_key(key): value for key, value in settings.items()}
    sections = {name: flat.pop(name) for name in ARCHITECTURES if isinstance(flat.get(name), dict)}
    return flat | {_key(key): value for key, value in sections.get(architecture or "", {}).items()}


@cache
def _trainer_types() -> dict[str, Any]:
    from transformers import TrainingArguments

    hints = get_type_hints(TrainingArguments)
    return {field.name: hints[field.name] for field in dataclasses.fields(TrainingArguments)}


def _config_types(architecture: str | None) -> dict[str, Any]:
    kinds = [ARCHITECTURES[architecture]] if architecture else ARCHITECTURES.values()
    return {
        name: hint
        for kind in kinds
        for owner in reversed(kind.config_class.__mro__)
        if owner.__module__.startswith("hf_vit")
        for name, hint in vars(owner).get("__annotations__", {}).items()
        if name not in ("presets", "format_version", "num_channels", "partly_new")
        and not name.startswith("bag_")
    }


def _checked(name: str, value: Any, hint: Any) -> Any:
    """Text, as flags and recipes give it, is read as the field's type."""
    if hint is Any:
        return value
    if isinstance(value, int | list | tuple) and name in (
        "label_level",
        "label_column",
        "channels",
    ):
        value = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    if name == "stages" and isinstance(value, str):
        value = value.strip("[]").replace(",", " ").split()
    readings = [os.fspath(value) if isinstance(value, os.PathLike) else value]
    if isinstance(value, str):
        word = value.strip().lower()
        if word.startswith(("[", "{")) and name not in _OWN:
            readings = [_parse(value, name)]
        elif word in ("null", "~", ""):
            readings = [None]
        readings += [word, value.split(","), *([None] if word == "none" else [])]
    adapter = pydantic.TypeAdapter(hint, config={"arbitrary_types_allowed": True})
    complaints = []
    for reading in readings:
        try:
            return adapter.validate_python(reading)
        except pydantic.ValidationError as error:
            complaints.append(error.errors()[0]["msg"])
    raise HfVitError(f"{name} cannot be {value!r}. {complaints[0]}.")


def _check_trainer(settings: dict[str, Any]) -> None:
    """What the Trainer would trip over only after the pass over the images."""
    for name, value in settings.items():
        if (
            name.endswith(("batch_size", "accumulation_steps", "train_epochs"))
            and not (value or 0) > 0
        ):
            raise HfVitError(f"{name} must be above 0.")
        is_amount = name in ("learning_rate", "weight_decay", "warmup_steps", "max_grad_norm")
        if is_amount and not 0 <= (value or 0) < math.inf:
            raise HfVitError(f"{name} must be a number of at least 0.")
        if name == "label_smoothing_factor" and not 0 <= value < 1:
            raise HfVitError(f"{name} must be from 0 to below 1.")
    if wanted := settings.get("report_to"):
        from transformers.integrations import get_available_reporting_integrations

        wanted = {wanted} if isinstance(wanted, str) else set(wanted)
        if missing := wanted - {"none", "all", *get_available_reporting_integrations()}:
            raise HfVitError(f"report_to: {min(missing)} is not installed. Install it with pip.")


def _check_stages(options: Options, beyond_the_effort: set[str]) -> None:
    stages = options.stages
    needs = {"stop-if-enough": {"probe", "tune"}, "blend": {"probe", "refit"}, "refit": {"tune"}}
    needs["keep-better"] = {"probe", "tune"}
    if not stages or list(stages) != [name for name in STAGES if name in stages]:
        raise HfVitError(f"stages must be some of {', '.join(STAGES)}, in that order.")
    for name in stages:
        if lacking := needs.get(name, set()) - set(stages):
            raise HfVitError(f"The stage {name} needs the stage {min(lacking)}.")
    idle = {name for name in TUNING_OPTIONS if getattr(options, name) != getattr(Options, name)}
    idle |= options.trainer.keys() - {"bf16", "fp16", "use_cpu"}
    idle &= beyond_the_effort
    if idle and "tune" not in stages:
        raise HfVitError(
            f"{min(idle)} has no effect with --effort fast, or without the stage tune."
        )


def _ranges(
    settings: Mapping[str, Any], types: Mapping[str, Any]
) -> dict[str, tuple[float, float]]:
    """The settings that are given as `[first, second]`."""
    ranges = {}
    for name in RANGED:
        ends = settings.get(name)
        if isinstance(ends, str) and ends.lstrip().startswith("["):
            ends = _parse(ends, name)
        if isinstance(ends, list | tuple):
            end = types.get(name, Annotated[float, pydantic.Field(ge=0, lt=math.inf)])
            ranges[name] = _checked(name, ends, tuple[end, end])  # type: ignore[valid-type]
    return ranges


def resolve(
    recipe: str | os.PathLike | None, flags: Mapping[str, Any], architecture: str | None = None
) -> Options:
    """With no architecture yet, sections for one are left out and any config field is accepted."""
    if recipe in ("fast", "balanced", "full"):
        chosen: dict[str, Any] = {"effort": recipe}
    else:
        chosen = _flatten(read_recipe(recipe), architecture) if recipe else {}
    flags = _flatten({key: value for key, value in flags.items() if value is not None}, None)
    if "preset" in flags:  # It replaces the recipe's design.
        design = _config_types(architecture).keys() - {*_OWN, *FREE_FIELDS}
        chosen = {key: value for key, value in chosen.items() if key not in design}
    chosen |= flags
    own_types = {
        name: Annotated[field.type, pydantic.Field(**limits)] if limits else field.type
        for name, field in _OWN.items()
        for limits in [field.metadata["limits"]]
    }
    scratch = not _checked("pretrained", chosen.get("pretrained", True), bool)
    effort = chosen.get("effort", "full" if scratch else Options.effort)
    effort = _checked("effort", effort, own_types["effort"])
    # An effort's section for an architecture is made for that architecture's pretrained weights.
    of_the_effort = _flatten(read_recipe(effort), None if scratch else architecture)
    settings = (
        of_the_effort | (FROM_RANDOM_WEIGHTS if scratch else {}) | chosen | {"effort": effort}
    )
    own, trainer, config = {}, {}, {}
    config_types = _config_types(architecture)
    ranges = _ranges(settings, own_types)
    settings |= {name: first for name, (first, _) in ranges.items()}
    for name, value in settings.items():
        if name in own_types:
            own[name] = _checked(name, value, own_types[name])
        elif name in config_types:
            config[name] = _checked(name, value, config_types[name])
        elif name in MANAGED:
            raise HfVitError(f"{name} cannot be set. Use {MANAGED[name]}.")
        elif name in _trainer_types():
            trainer[name] = _checked(name, value, _trainer_types()[name])
            if isinstance(trainer[name], dict):  # TrainingArguments reads the types within
                trainer[name] = json.dumps(trainer[name])
        elif name in _config_types(None):
            raise HfVitError(f"{name} is not a setting of a {architecture} model.")
        else:
            known = [*own_types, *config_types, *_trainer_types(), *SHORT_NAMES]
            guess = "".join(
                f" Did you mean {n}?" for n in difflib.get_close_matches(name, known, 1)
            )
            raise HfVitError(f"Unknown option {name}.{guess or ' See `hf-vit train --help`.'}")
    _check_trainer(trainer)
    if scratch and effort != "full":
        raise HfVitError(f"--effort {effort} needs pretrained weights. Use --effort full.")
    options = Options(**own, trainer=trainer, config=config, ranges=ranges)
    _check_stages(options, {name for name in chosen if chosen[name] != of_the_effort.get(name)})
    return options
