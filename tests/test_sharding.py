"""Training under training/accelerate/fsdp.yaml, on two CPU processes or on the GPUs there are."""

import json

import pytest
import torch
from helpers import DEVICES, ROOT, changed, flags, python

# Several runs share one launch, since importing takes longer than training. The last is stopped
# once, and then resumed.
RUNS = """
import json, sys
import accelerate.state as state
from hf_vit import finetune
from hf_vit.train import run, trainer

begin = state.AcceleratorState.__init__
def shard_on_a_cpu_too(self, *arguments, **options):
    begin(self, *arguments, **options)
    if self.distributed_type == "MULTI_CPU" and options.get("fsdp_plugin"):
        self.distributed_type, self.fsdp_plugin = state.DistributedType.FSDP, options["fsdp_plugin"]
state.AcceleratorState.__init__ = shard_on_a_cpu_too

train = trainer.ImageTrainer.train_or_resume
def checked(self):
    train(self)
    assert any(hasattr(each, "full_tensor") for each in self.model.parameters())
trainer.ImageTrainer.train_or_resume = checked

runs = json.loads(sys.argv[1])
finish, run.finish = run.finish, lambda *_: None
finetune(**runs[-1])
run.finish = finish
for options in runs:
    finetune(**options)
"""


@pytest.mark.parametrize("device", DEVICES)
def test_sharded_runs_train_and_resume(device, tiny, colours, tmp_path):
    common = {"data": colours, "device": device, "dtype": "bfloat16", "stages": "probe,tune"}
    common |= {"max_steps": 3, "save_steps": 2, "flips": "none"}
    runs = [
        {"model": tiny["hybrid"], "out": tmp_path / "hybrid"},
        {"model": tiny["vt"], "out": tmp_path / "vt"},
        {"model": tiny["vit"], "out": tmp_path / "lora", "lora_rank": 2},
        {"model": tiny["swin"], "out": tmp_path / "resumed"},
    ]
    (tmp_path / "runs.py").write_text(RUNS)
    launch = flags(
        config_file=ROOT / "training/accelerate/fsdp.yaml",
        num_processes=2 if device == "cpu" else torch.cuda.device_count(),
        main_process_port=29511 if device == "cpu" else 29512,
    )
    listed = json.dumps([common | options for options in runs], default=str)
    done = python("-m", "accelerate.commands.launch", *launch, tmp_path / "runs.py", listed)
    assert "Resuming from checkpoint" in done.stderr
    assert all(changed(options["model"], options["out"]) for options in runs)
