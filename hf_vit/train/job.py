"""What every stage of a run shares, on every process."""

import atexit
import gc
import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from hf_vit.data.examples import Example
from hf_vit.data.parallel import core_count
from hf_vit.errors import HfVitError
from hf_vit.features.runtime import Runtime, choose_device
from hf_vit.features.store import FeatureStore
from hf_vit.train.clock import Clock
from hf_vit.train.options import Options
from hf_vit.weights.folder import features_folder, run_folder, work_folder
from hf_vit.weights.load import Loaded, weights_digest

T = TypeVar("T")

TUNING = "tuning"  # in the work folder
COMPLETE = "complete"  # marks a checkpoint that was written whole
# NFS may go on showing a folder as it was for this long.
NETWORK_DISK_SECONDS = 65


def complete_checkpoints(folder: str | Path) -> list[Path]:
    """Oldest first."""
    markers = Path(folder).glob(f"checkpoint-*/{COMPLETE}")
    return sorted((each.parent for each in markers), key=lambda f: int(f.name.split("-")[1]))


def join_processes(options: Options) -> tuple[PartialState, Runtime]:
    """Under `accelerate launch`, each process gets its own device."""
    device = choose_device("cpu" if options.trainer.get("use_cpu") else options.device)
    if device.index is not None:
        raise HfVitError("For training, use --device cuda and choose with CUDA_VISIBLE_DEVICES.")
    atexit.unregister(_close_process_group)  # See `leave_together`.
    # The other processes wait while the first fits a head, which can outlast NCCL's ten minutes.
    processes = PartialState(cpu=device.type == "cpu", timeout=timedelta(hours=6))
    if "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        torch.set_num_threads(core_count())  # The launcher leaves each process a single thread.
    names = {"bf16": "bfloat16", "fp16": "float16"}
    asked = [name for flag, name in names.items() if options.trainer.get(flag)]
    if not asked and options.trainer.get("bf16") is False:
        asked = ["float32"]
    launched = names.get(os.environ.get("ACCELERATE_MIXED_PRECISION", ""))
    dtype = options.dtype or (asked[0] if asked else launched)
    # The state is a singleton, and remembers the device of an earlier run in this process.
    is_placed = device.type != "cpu" and processes.num_processes > 1
    return processes, Runtime.choose(processes.device if is_placed else device, dtype)


def leave_together() -> None:
    """After a run that ended well. No process goes on before the first has saved the model."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return
    PartialState().wait_for_everyone()
    # Not now, since the caller may train again. Nor after an error, when it can wait for ever.
    atexit.register(_close_process_group)


def _close_process_group() -> None:
    """A thread of gloo's that frees a tensor while Python shuts down aborts the process."""
    PartialState().destroy_process_group()
    # The threads end with the last reference to the group, and a Trainer's are in cycles.
    gc.unfreeze()
    gc.collect()


@dataclass
class Job:
    options: Options
    processes: PartialState
    runtime: Runtime
    out: Path
    clock: Clock
    work: Path = field(init=False)  # the checkpoints of this very data and these very options
    stores: dict[Path, FeatureStore] = field(default_factory=dict)  # those that it has used

    @property
    def features_folder(self) -> Path:
        return features_folder(self.out)

    def begin(self, base: Loaded, examples: Iterable[Example]) -> None:
        """Finds the work of an earlier try, or makes room for new."""
        setting = (self.processes.num_processes, self.runtime.device.type, self.runtime.dtype)
        self.work = work_folder(self.out, _fingerprint(self.options, base, examples, setting))

    def require_shared_disk(self) -> None:
        """Each process must see the checkpoints that the first one writes."""
        if self.processes.num_processes == 1:
            return

        def new_sign() -> str:
            return tempfile.mkdtemp(prefix=".sign-", dir=run_folder(self.out))

        # Found by its name alone, since each node may mount the disk elsewhere.
        sign = run_folder(self.out) / Path(self.on_first(new_sign)).name
        deadline = time.monotonic() + NETWORK_DISK_SECONDS
        while not sign.exists() and time.monotonic() < deadline:
            time.sleep(0.5)
        is_shared = all(gather_object([sign.exists()]))
        self.on_first(sign.rmdir)
        if not is_shared:
            raise HfVitError(
                f"Not every process can see {run_folder(self.out)}.\n"
                "With several nodes, put --out on a disk that they all share."
            )

    def on_first(self, function: Callable[[], T]) -> T:
        """Run on the first process alone, and give every process the result."""
        result = function() if self.processes.is_main_process else None
        return broadcast_object_list([result])[0] if self.processes.num_processes > 1 else result  # type: ignore[return-value]


def _fingerprint(options: Options, base: Loaded, examples: Iterable[Example], setting: Any) -> str:
    """Differs whenever anything differs that a checkpoint depends on."""
    model = [base.model.config.to_dict(), weights_digest(base.model)]
    facts = [asdict(options), model, asdict(base.preprocessing), setting]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode())
    for example in examples:
        digest.update(
            example.digest + repr((example.labels, example.split, example.group)).encode()
        )
    return digest.hexdigest()[:16]
