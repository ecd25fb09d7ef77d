"""Timing and printing, for every benchmark. Import it first: it turns off all telemetry."""

import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(
    CI="true",
    NNCF_CI="1",
    ORT_DISABLE_TELEMETRY="1",
    GRADIO_ANALYTICS_ENABLED="False",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_HUB_ETAG_TIMEOUT="600",  # for the peers; see hf_vit/data/hub_timeouts.py
    TRANSFORMERS_VERBOSITY="error",
)

VIT_B = "google/vit-base-patch16-224"
VIT_S = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
SWIN_T = "microsoft/swin-tiny-patch4-window7-224"
# Our checkpoint, and the same design in timm.
PAIRS = {
    "ViT-B/16": (VIT_B, "vit_base_patch16_224"),
    "Swin-T": (SWIN_T, "swin_tiny_patch4_window7_224"),
}


def data_folder() -> Path:
    if "HF_VIT_DATA" not in os.environ:
        sys.exit("Set HF_VIT_DATA to the folder of real images.")
    return Path(os.environ["HF_VIT_DATA"]).resolve()


def race(runners: dict[str, Callable[[], Any]], rounds: int = 5) -> dict[str, float]:
    """Median seconds after a warm-up. The runners take turns, so that noise falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds + 1):
        for name, run in runners.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


class Finished(NamedTuple):
    last_line: str
    seconds: float
    peak_megabytes: float


def whole_process(*words: object) -> Finished:
    """Run Python with these arguments."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen([sys.executable, *map(str, words)], stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0), err.seek(0)
        if status:
            sys.exit(err.read()[-3000:])
        return Finished(out.read().strip().rpartition("\n")[2], seconds, usage.ru_maxrss / 1024)


def hf_vit(*words: object) -> tuple[dict[str, Any], float]:
    """A command's JSON, and the seconds of its whole process."""
    done = whole_process("-m", "hf_vit", *words, "--json")
    return json.loads(done.last_line), done.seconds


class Forked(NamedTuple):
    value: Any
    seconds: float
    peak_megabytes: float


def _measured(function: Callable[..., Any], *arguments: Any) -> Forked:
    start = time.perf_counter()
    value = function(*arguments)
    seconds = time.perf_counter() - start
    return Forked(value, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def in_fork(function: Callable[..., Any], *arguments: Any) -> Forked:
    """With this process's imports, and its own peak memory. Torch must not have computed yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measured, function, *arguments).result()


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(cells: Iterable[str]) -> None:
    cells = list(cells)
    print()
    row(*cells)
    print("|" + "---|" * len(cells))
