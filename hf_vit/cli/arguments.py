"""The commands and their flags."""

import argparse
import dataclasses
import math
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from hf_vit import __version__
from hf_vit.data.examples import DataOptions
from hf_vit.train.options import Options

MODEL = "a model folder or a Hub id: ours, or a ViT, DINOv2, Swin or ResNet of transformers or timm"
DATA = "a folder, zip, table, Parquet file, Hub data set id, or `sample`"
IMAGES = "image files, folders or zips"
# Options for `finetune` are gathered under this prefix.
SETTING = "setting:"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")

    def flag(self, name: str, help: str) -> None:
        self.add_argument(name, action="store_true", help=help)

    def data_options(self) -> None:
        for field in dataclasses.fields(DataOptions):
            if field.type is bool:
                self.flag(_flag(field.name), field.metadata["help"])
            else:
                kinds: dict[Any, Any] = {int | None: _count, float | None: _amount}
                kind = kinds.get(field.type, str)
                self.add_argument(_flag(field.name), type=kind, help=field.metadata["help"])

    def runtime_options(self) -> None:
        for field in dataclasses.fields(Options):
            if field.name in ("device", "dtype"):
                self.add_argument(_flag(field.name), help=field.metadata["help"])

    def output(self, metavar: str, help: str, required: bool = False) -> None:
        self.add_argument("--out", type=Path, metavar=metavar, help=help, required=required)
        self.flag("--overwrite", "replace what is there")

    def setting(self, flag: str, help: str, is_switch: bool) -> None:
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if is_switch else {}
        self.add_argument(flag, dest=SETTING + flag[2:], metavar="X", help=help, **switch)


def _share(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError("give a number between 0 and 1")
    return float(text)


def _amount(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("give a number above 0")
    return float(text)


def _count(text: str) -> int:
    _amount(text)
    return int(text)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _train(parser: Parser, argv: Sequence[str], needs_data: bool = True) -> None:
    parser.epilog = (
        "Any field of TrainingArguments or of the model's config is a flag too, such as "
        "--learning-rate 1e-4, --epochs 10, --batch-size 32, --report-to wandb or --patch-size 8."
    )
    parser.add_argument("data", metavar="DATA", help=DATA, nargs=None if needs_data else "?")
    parser.output("DIR", "the model folder; by default named after DATA")
    parser.add_argument("--recipe", help="scratch, linformer-classic, or a YAML file of options")
    parser.flag("--demo", "then open the demo")
    parser.add_argument("--port", type=int, help="for the demo")
    parser.add_argument("--push", metavar="REPO", help="then upload the model to the Hub")
    parser.flag("--public", "let anyone see that repository")
    for field in dataclasses.fields(Options):
        if field.metadata:
            shown = f" (default {field.default})" if field.name in ("model", "effort") else ""
            is_switch = field.type in (bool, bool | None)
            parser.setting(_flag(field.name), field.metadata["help"] + shown, is_switch)
    # The rest are checked once transformers is loaded.
    for flag in {word.partition("=")[0] for word in argv if re.match(r"--\w", word)}:
        if flag not in parser._option_string_actions and flag != "--json":
            parser.setting(flag, argparse.SUPPRESS, is_switch=True)


def _inspect(parser: Parser) -> None:
    parser.add_argument("data", metavar="DATA", help=DATA)
    parser.data_options()


def _predict(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("inputs", metavar="INPUT", nargs="+", type=Path, help=IMAGES)
    parser.output("FILE.csv", "by default, rows go to standard output")
    parser.flag("--probabilities", "add a column for each class")
    parser.add_argument("--top-k", type=int, default=1, metavar="K", help="add the runners-up")
    parser.add_argument(
        "--sort-into", type=Path, metavar="DIR", help="copy each image into a folder for its class"
    )
    parser.add_argument(
        "--like", type=Path, metavar="FILE", help="follow a sample submission's ids and columns"
    )
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--kaggle", metavar="CLASS", help="write id,label with its probability")
    style.add_argument("--bags", action="store_true", help="one answer for each folder of slides")
    style.add_argument(
        "--tile",
        metavar="PIXELS",
        type=int,
        nargs="?",
        const=0,
        help="classify large images tile by tile; class maps go beside --out",
    )
    parser.add_argument(
        "--mpp",
        type=_amount,
        help="the slide's microns per pixel or, if it states those, the training images'",
    )
    parser.flag("--keep-blank", "classify tiles of glass, white and black too")
    parser.runtime_options()


def _embed(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL}; it needs no head")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", type=Path, help=IMAGES)
    parser.output("FILE.parquet", "with the columns file and embedding", required=True)
    parser.runtime_options()


def _evaluate(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("data", metavar="DATA", help=DATA)
    parser.output("DIR", "for metrics.json and report.html; by default a new folder in MODEL.run")
    parser.add_argument(
        "--specificity",
        type=_share,
        default=Options.specificity,
        help="for each class's sensitivity",
    )
    parser.flag("--keep-trained", "score images that the model was trained on too")
    parser.data_options()
    parser.runtime_options()


def _explain(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("inputs", metavar="IMAGE", nargs="+", type=Path, help=IMAGES)
    parser.output("PATH", "a .png file for one image, or a folder", required=True)
    parser.add_argument("--label", help="a class name or id; by default the predicted class")
    parser.add_argument(
        "--method", choices=("evidence", "rollout", "attention"), default="evidence"
    )
    parser.add_argument("--block", type=int, default=-1, help="for attention, from 0")
    parser.add_argument("--head", type=int, help="for attention; by default the mean of all")
    parser.add_argument(
        "--point", type=float, nargs=2, metavar=("X", "Y"), help="for attention: whose, in pixels"
    )
    parser.runtime_options()


def _convert(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.output("DIR", "the model folder", required=True)
    parser.add_argument("--to", choices=("linformer",), help="change a ViT's attention")
    parser.add_argument("--data", metavar="IMAGES", help="to distil on; labels are not needed")
    parser.add_argument("--steps", type=int, help="of distillation")
    parser.add_argument("--k", type=int, help="the Linformer's key length")


def _optimize(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("--data", required=True, help=f"{DATA}; labels are optional")
    parser.add_argument(
        "--max-drop", type=float, default=1.0, metavar="POINTS", help="of accuracy (default 1)"
    )
    parser.add_argument(
        "--minutes", type=_amount, default=10.0, help="for the search and a student (default 10)"
    )
    parser.flag("--unseen", "for a model with no .run folder: it was not trained on these images")
    parser.output("DIR", "the optimized model folder", required=True)
    parser.data_options()
    parser.runtime_options()


def _export(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.output("DIR", "for classifier.onnx, model.onnx and their settings", required=True)
    parser.flag("--int8", "round the linear layers' weights to 8 bits, for smaller files")


def _demo(parser: Parser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="*", help=MODEL)
    parser.add_argument("--port", type=int, help="by default the first free one from 7860")
    parser.add_argument("--host", default="127.0.0.1", help="0.0.0.0 opens it to the network")
    parser.flag("--share", "also make a public link through Gradio's servers, for Colab or Kaggle")
    parser.runtime_options()


def _teach(parser: Parser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a model folder, or a new one")
    parser.add_argument("--data", help="by default the data that the model was trained on")
    parser.add_argument(
        "--unlabelled", metavar="INPUT", nargs="+", type=Path, default=[], help=f"{IMAGES} to label"
    )
    parser.add_argument("--model", help="the base of a new model; by default vit")
    parser.add_argument("--port", type=int, help="by default any free one")
    parser.data_options()
    parser.runtime_options()


def _push(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("repo", metavar="REPO", help="owner/name")
    parser.add_argument("--space", metavar="REPO", help="also create a Space that serves it")
    parser.flag("--static", "make that Space a free page that runs the model in the browser")
    parser.flag("--public", "let anyone see them")
    parser.flag("--overwrite", "replace another model, or app, that is there")


def _with_switches_set(argv: list[str]) -> list[str]:
    """A switch may take `true` or `false`, but `--balance-classes photos` must not take DATA."""
    if argv[:1] != ["train"] or {"-h", "--help"} & set(argv):
        return argv
    parser = Parser(prog="hf-vit train")
    _train(parser, argv, needs_data=False)
    if parser.parse_known_args(argv[1:])[0].data is not None:
        return argv
    for place, (word, after) in enumerate(pairwise(argv)):
        is_switch = getattr(parser._option_string_actions.get(word), "nargs", None) == "?"
        if is_switch and (Path(after).exists() or after == "sample" or "/" in after):
            return [*argv[:place], f"{word}=true", *argv[place + 1 :]]
    return argv


def parse(argv: Sequence[str]) -> argparse.Namespace:
    # --learning_rate, as other Trainer scripts spell it
    argv = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
    argv = _with_switches_set(argv)
    parser = Parser(prog="hf-vit", description="Train, explain and publish vision transformers.")
    parser.add_argument("--version", action="version", version=f"hf-vit {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, add, help in [
        ("train", lambda each: _train(each, argv), "fine-tune a classifier on your images"),
        ("inspect", _inspect, "show the classes, splits and faults of a data set"),
        ("predict", _predict, "classify images"),
        ("embed", _embed, "write each image's features"),
        ("evaluate", _evaluate, "score a model and write a report"),
        ("explain", _explain, "draw the evidence for an answer"),
        ("convert", _convert, "save a checkpoint in our format"),
        ("optimize", _optimize, "find a model's fastest form within an accuracy budget"),
        ("export", _export, "write ONNX"),
        ("demo", _demo, "open the app in a browser"),
        ("teach", _teach, "review labels and add examples in a browser"),
        ("push", _push, "upload a model, and a Space, to the Hub"),
    ]:
        command = commands.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.")
        add(command)
        if name not in ("demo", "teach"):
            command.flag("--json", "print one JSON object and nothing else")
    return parser.parse_args(argv)
