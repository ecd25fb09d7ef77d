"""The `hf-vit` command: arguments in, text out. Libraries load only once a command runs."""

import gc
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import NoReturn

from hf_vit.cli.arguments import parse
from hf_vit.errors import HfVitError

ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    # Huge pages for large tensors: a training step otherwise spends a tenth in page faults.
    "THP_MEM_ALLOC_ENABLE": "1",
}


def run(argv: Sequence[str] | None = None) -> NoReturn:
    """`main` as a whole process."""
    # A class name that the terminal's encoding lacks must not end a finished run with a crash.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = main(argv)
    gc.freeze()  # or the way out would search every object for cycles
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        # Importing torch, or exporting, makes millions of lasting objects. Searching them for
        # cycles as they come takes a second.
        gc.set_threshold(100_000)
        for library in ("imagecodecs", "tifffile", "bs4"):
            logging.getLogger(library).setLevel(logging.CRITICAL)
        command = getattr(import_module("hf_vit.cli.commands"), arguments.command)
        wants_json = getattr(arguments, "json", False)
        with warnings.catch_warnings(), redirect_stdout(sys.stderr if wants_json else sys.stdout):
            if not sys.warnoptions:
                warnings.simplefilter("ignore")
            outcome = command(arguments)
        if outcome.facts is not None and wants_json:
            print(json.dumps(outcome.facts), flush=True)
        elif outcome.text:
            print(outcome.text, flush=True)
        if outcome.then:
            with redirect_stdout(sys.stderr if wants_json else sys.stdout):
                outcome.then()
        return outcome.status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (MemoryError, RuntimeError) as error:
        # torch reports a full GPU, and a full main memory, as a RuntimeError.
        is_full = re.search("out of memory|can't allocate memory|not enough memory", str(error))
        if isinstance(error, RuntimeError) and not is_full:
            raise
        advice = "Use a smaller model or, in training, a lower --image-size or --batch-size."
        print(f"hf-vit: Out of memory. {advice}", file=sys.stderr)
        return 1
    except (HfVitError, OSError) as error:
        print(f"hf-vit: {error}", file=sys.stderr)
        return 1
