"""The Trainer, with uint8 batches, augmentation on the device and kill-proof checkpoints."""

import math
import multiprocessing
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.data import get_worker_info
from transformers import PrinterCallback, Trainer, TrainingArguments

from hf_vit.console import say
from hf_vit.data.augment import DRAWS, Augmentation
from hf_vit.data.cached import CachedPreprocessing
from hf_vit.data.examples import Example
from hf_vit.data.parallel import core_count, map_ahead
from hf_vit.data.preprocess import Preprocessing
from hf_vit.errors import HfVitError
from hf_vit.models.fast import WeightCache, frozen_weights
from hf_vit.train.callbacks import PaceCallback, ProgressCallback
from hf_vit.train.clock import Pace
from hf_vit.train.job import COMPLETE, Job, complete_checkpoints
from hf_vit.train.muon import Muon

# The model, normalized pixels and the images' row numbers, to the loss and the logits.
Objective = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]

MOST_STEPS_BETWEEN_SAVES = 1000
SHARE_DONE = "share-done"  # in a checkpoint


class _Collate:
    """Row numbers to a uint8 batch. As a transform of the data set, it would be hashed whole."""

    def __init__(self, examples: list[Example], preprocessing: Preprocessing) -> None:
        self.sources, self.images = (
            [each.source for each in examples],
            CachedPreprocessing.of(preprocessing),
        )
        # Now, on every core, and so that the workers share them.
        new = [source for source in self.sources if source not in self.images.pixels]
        for _ in map_ahead(self.images.load, new[: self.images.room]):
            pass

    def __call__(self, items: list[dict[str, int]]) -> dict[str, Any]:
        rows = [item["row"] for item in items]
        sources = [self.sources[row] for row in rows]
        is_quick = get_worker_info() or all(source in self.images.pixels for source in sources)
        each = map if is_quick else partial(map_ahead, chunk=1)
        pixels = torch.stack(list(each(self.images.load, sources)))
        # The tensor goes to the device, to be gathered in evaluation. The list stays here.
        return {"pixels": pixels, "row": torch.tensor(rows), "rows": rows}


def _rows(first: int, count: int) -> datasets.Dataset | None:
    return datasets.Dataset.from_dict({"row": range(first, first + count)}) if count else None


def usual_workers(device: torch.device) -> int:
    """Processes that decode. Without them, the training process does so on threads.

    One that is not forked takes 500 MB, and runs again a script that has no `__main__` guard.
    """
    method = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    return min(12, core_count() - 1) if device.type == "cuda" and method == "fork" else 0


def training_arguments(job: Job, folder: str, images: int, **settings: Any) -> TrainingArguments:
    device, dtype = job.runtime
    on_gpu = device.type == "cuda"
    batch = settings.get("per_device_train_batch_size", 16)
    step = batch * job.processes.num_processes * settings.get("gradient_accumulation_steps", 1)
    steps_an_epoch = math.ceil(images / max(1, step))
    workers = settings.get("dataloader_num_workers", usual_workers(device))
    defaults = {
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": 4 * batch,
        "warmup_steps": 0.1,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.01,
        "seed": job.options.seed,
        "use_cpu": device.type == "cpu",
        "dataloader_num_workers": workers,
        "dataloader_persistent_workers": workers > 0,
        "dataloader_pin_memory": on_gpu,
        "ddp_find_unused_parameters": False,
        "accelerator_config": {"non_blocking": on_gpu},
        # A GPU can finish an epoch in less time than a checkpoint takes to write.
        "save_steps": min(MOST_STEPS_BETWEEN_SAVES, max(500 if on_gpu else 100, steps_an_epoch)),
        "logging_steps": max(2, min(50, steps_an_epoch // 5)),
        "logging_nan_inf_filter": False,
        "report_to": "none",
        "disable_tqdm": True,
    }
    if settings.get("load_best_model_at_end"):
        defaults["save_strategy"] = settings.get("eval_strategy", "no")
    fixed = {
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "remove_unused_columns": False,
        "label_names": ["row"],
    }
    try:
        arguments = TrainingArguments(str(job.work / folder), **defaults | settings | fixed)
    except ValueError as error:
        raise HfVitError(f"The Trainer refuses these options: {error}") from None
    # Left alone with several GPUs, the Trainer would use DataParallel, and without mixed precision.
    arguments._n_gpu = min(1, arguments.n_gpu)
    # The launcher's precision would otherwise win over `--dtype float32`.
    arguments.mixed_precision = "bf16" if arguments.bf16 else "fp16" if arguments.fp16 else "no"
    return arguments


class ImageTrainer(Trainer):
    def __init__(
        self,
        job: Job,
        title: str,
        preprocessing: Preprocessing,
        objective: Objective,
        rate_of: Callable[[str], float],
        train: list[Example],
        validation: list[Example],
        flips: str,
        sizes: list[tuple[int, int]] | None = None,
        pace: Pace | None = None,
        **arguments: Any,
    ) -> None:
        """`rate_of` gives a parameter's learning rate, by its name, as a factor.

        The objective's rows count through `train` and on through `validation`. `sizes` are those
        of the pictures in each half of the schedule, which `pace` may hurry.
        """
        self.pace = pace or Pace()
        super().__init__(
            train_dataset=_rows(0, len(train)),
            eval_dataset=_rows(len(train), len(validation)),
            data_collator=_Collate(train + validation, preprocessing),
            callbacks=[PaceCallback(self.pace, job), ProgressCallback(title, self.pace)],
            **arguments,
        )
        self.remove_callback(PrinterCallback)
        if self.accelerator.is_fsdp2:
            # FSDP would cast every weight to half precision, a BatchNorm's and the head's too.
            self.accelerator.state.fsdp_plugin.mixed_precision_policy = None
        self.model_accepts_loss_kwargs = False  # The objective is a mean over its batch.
        options, self.options, self.dtype = job.options, job.options, job.runtime.dtype
        self.preprocessing, self.objective, self.rate_of = preprocessing, objective, rate_of
        self.sizes = sizes or [preprocessing.size] * 2
        # A pretrained BatchNorm keeps its statistics, which small batches would only blur.
        self.settled_norms = []
        if options.pretrained:
            self.settled_norms = [m for m in self.model.modules() if isinstance(m, nn.BatchNorm2d)]
        self.packed: WeightCache = {}  # of the blocks that are not tuned
        self.augment = Augmentation(
            options.min_crop, flips, options.colour_jitter, options.trivial_augment
        )

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, **_: Any
    ) -> Any:
        pixels, rows = inputs["pixels"], torch.tensor(inputs["rows"])
        if model.training:
            for norm in self.settled_norms:
                norm.eval()
            # Chance follows from the seed, the epoch and the image, so that a resumed run, or
            # another batch size, sees the same pictures.
            when = [self.args.seed, int(self.state.epoch or 0)]
            chances = [np.random.default_rng([*when, row]) for row in rows.tolist()]
            draws = np.stack([chance.random(DRAWS, np.float32) for chance in chances])
            torch.manual_seed(chances[0].integers(2**62))
            size = self.sizes[self.pace.share_done >= 0.5]
            with torch.autocast(pixels.device.type, enabled=False):
                pixels = self.augment(pixels, torch.from_numpy(draws), size)
        # Accelerate adds autocast to a model by itself, except under FSDP.
        with frozen_weights(self.packed), self.accelerator.autocast():
            loss, logits = self.objective(model, self.preprocessing.normalize(pixels), rows)
        return (loss, {"logits": logits}) if return_outputs else loss

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            model = self.model if model is None else model
            kind, settings = self.get_optimizer_cls_and_kwargs(self.args, model)
            if self.options.muon:
                if kind is not torch.optim.AdamW:
                    raise HfVitError("--optim and Muon exclude each other. Add --muon false.")
                kind, settings = Muon, settings | {"dtype": self.dtype}
            alike = defaultdict(list)
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    # Gains, biases, tokens and positions are not pulled towards zero.
                    decays = parameter.ndim > 1 and name.endswith("weight")
                    orthogonal = decays and not re.search(r"\b(head|projections)\.", name)
                    alike[self.rate_of(name), decays, orthogonal].append(parameter)
            rate, decay = self.args.learning_rate, self.args.weight_decay
            groups = [
                {"params": each, "lr": rate * factor, "weight_decay": decay * decays}
                | {"orthogonal": orthogonal}
                # The first group's rate is the one that is logged.
                for (factor, decays, orthogonal), each in sorted(alike.items(), reverse=True)
            ]
            self.optimizer: Any = kind(groups, **settings)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is not None:
            return self.lr_scheduler
        if self.options.epoch_decay is None:
            scheduler = super().create_scheduler(num_training_steps, optimizer)
            if (self.pace.seconds or self.pace.patience) and hasattr(scheduler, "lr_lambdas"):
                by_step = scheduler.lr_lambdas[0]

                def by_pace(step: int) -> float:
                    return by_step(max(step, self.pace.share_done * num_training_steps))

                scheduler.lr_lambdas = [by_pace] * len(scheduler.lr_lambdas)
            return scheduler
        steps = math.ceil(len(self.train_dataset) / self.get_total_train_batch_size(self.args))
        self.lr_scheduler: Any = torch.optim.lr_scheduler.StepLR(
            optimizer or self.optimizer, steps, self.options.epoch_decay
        )
        return self.lr_scheduler

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """A checkpoint counts once it is marked, and only then do older ones go."""
        keep, self.args.save_total_limit = self.args.save_total_limit, None
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        if not (folder / COMPLETE).exists():
            try:
                super()._save_checkpoint(model, trial)
            except (OSError, RuntimeError, SafetensorError) as error:
                raise HfVitError(
                    f"{folder} could not be written ({error}).\n"
                    "If the disk is full, make room and run the same command to resume."
                ) from None
        self.args.save_total_limit = keep
        self.accelerator.wait_for_everyone()
        if not self.args.should_save:
            return
        (folder / SHARE_DONE).write_text(str(self.pace.share_done))
        for file in filter(Path.is_file, folder.rglob("*")):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        (folder / COMPLETE).touch()
        for old in complete_checkpoints(self.args.output_dir)[: -(keep or 1)]:
            if str(old) != self.state.best_model_checkpoint:
                (old / COMPLETE).unlink()
                shutil.rmtree(old)

    def train_or_resume(self) -> None:
        newest = complete_checkpoints(self.args.output_dir)[-1:]
        if newest:
            say(f"Resuming from {newest[0].name}.")
        self.pace.begin(float((newest[0] / SHARE_DONE).read_text()) if newest else 0)
        self.train(str(newest[0]) if newest else None)

    def trained_tensors(self) -> dict[str, Tensor]:
        """On the CPU, named as `assemble` wants them, with any adapters merged in."""
        model = self.accelerator.unwrap_model(
            self.model, keep_fp32_wrapper=False, keep_torch_compile=False
        )
        if self.options.lora_rank and hasattr(model, "merge_and_unload"):
            model = model.merge_and_unload()
        tensors = model.state_dict()
        # Under FSDP each process holds a part of each tensor.
        return {
            name.removeprefix("encoder."): (
                t.full_tensor() if hasattr(t, "full_tensor") else t
            ).cpu()
            for name, t in tensors.items()
        }
