import errno
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from helpers import (
    QUICK,
    ROOT,
    class_folders,
    flags,
    metrics,
    picture,
    python,
    weights,
)

from hf_vit import finetune
from hf_vit.train import probe

KILLED_IN_MID_SAVE = """
import os, signal, sys, transformers
from hf_vit.cli import main

save = transformers.Trainer._save_rng_state
def die(self, folder):
    if self.state.global_step == 8:
        os.kill(os.getpid(), signal.SIGKILL)
    save(self, folder)
transformers.Trainer._save_rng_state = die
main(sys.argv[1:])
"""


@pytest.mark.parametrize("design", ["swin", "new hybrid"])
def test_killed_and_resumed_equals_uninterrupted(design, cli, tiny, colours, tmp_path):
    start = {"model": tiny["swin"]} if design == "swin" else {"recipe": "scratch", "image_size": 16}
    options = flags(
        **QUICK,
        **start,
        device="cpu",  # A GPU's sums differ from run to run.
        save_steps=4,
        drop_path_rate=0.2,
        muon=True,
        mixup=0.2,
        trivial_augment=True,
    )
    command = ["train", str(colours), *options, "--out", str(tmp_path / "killed")]
    assert subprocess.run([sys.executable, "-c", KILLED_IN_MID_SAVE, *command]).returncode == -9
    assert not (tmp_path / "killed").exists()
    assert "Resuming from checkpoint-4" in cli(*command).err
    cli(*command[:-1], tmp_path / "whole")
    torch.testing.assert_close(
        weights(tmp_path / "killed"), weights(tmp_path / "whole"), atol=0, rtol=0
    )


def test_a_full_disk_leaves_a_checkpoint_for_the_same_run_alone(cli, tiny, tmp_path, monkeypatch):
    data, save = class_folders(tmp_path / "data", 16), torch.save

    def save_until_full(content, file):
        if "checkpoint-8" in str(file):
            raise OSError(errno.ENOSPC, "No space left on device")
        save(content, file)

    command = [
        "train",
        data,
        *flags(**QUICK, model=tiny["vit"], save_steps=4),
        "--out",
        tmp_path / "m",
        "--overwrite",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_until_full)
        assert "No space left" in cli(*command).err
        original = (data / "red/0.png").read_bytes()
        picture().save(data / "red/0.png")
        assert "Resuming" not in cli(*command).err
        (data / "red/0.png").write_bytes(original)
        assert "Resuming from checkpoint-4" in cli(*command).err
        assert "Starting anew" in cli(*command, "--flips", "all").err
        assert len(list(tmp_path.glob("m.run/work-*"))) == 2
    assert "Resuming from checkpoint-4" in cli(*command).err
    assert not list(tmp_path.glob("m.run/work-*"))


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}])
def test_a_run_resumes_whichever_read_out_its_first_head_chose(
    lora, tiny, colours, tmp_path, monkeypatch, capsys
):
    select, options = probe.select_probe, QUICK | lora | {"model": tiny["vit"]}

    def choosing(place):
        def forced(candidates, *rest):
            return replace(select([candidates[place]], *rest), read_out=place)

        return forced

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(probe, "select_probe", choosing(0))
        patch.setattr("hf_vit.train.run.finish", lambda *_: 1 / 0)
        finetune(colours, tmp_path / "m", **options)
    monkeypatch.setattr(probe, "select_probe", choosing(-1))
    assert metrics(finetune(colours, tmp_path / "m", **options))["accuracy"] == 1
    assert "Resuming" in capsys.readouterr().err


EFFORTS = ["fast", "balanced", "full"]


@pytest.mark.parametrize("effort", EFFORTS)
def test_two_ranks_form_one_run(effort, tiny, tmp_path):
    class_folders(tmp_path / "data/train", 48)
    class_folders(tmp_path / "data/val", 3, seed=1)
    options = {"model": tiny["vit"], "effort": effort, "dtype": "float32", "device": "cpu"}
    if effort != "fast":
        options |= {"max_steps": 4, "optim": "sgd", "lr": 0.02}
    if effort == "balanced":  # This data is too easy to be tuned on unasked.
        options["stages"] = "probe,tune,blend,refit,keep-better"
    launch = [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        *flags(num_processes=2, main_process_port=29501 + EFFORTS.index(effort)),
    ]
    script = [ROOT / "training/finetune.py", tmp_path / "data", "--out", tmp_path / "two", "--json"]
    done = python(*launch, *script, *flags(**options))
    assert json.loads(done.stdout)["images"] == 9
    one = finetune(
        tmp_path / "data", tmp_path / "one", **options, batch_size=None if effort == "fast" else 32
    )
    torch.testing.assert_close(weights(tmp_path / "two"), weights(one), atol=2e-3, rtol=2e-2)


LEAVING = """
import atexit, sys
from pathlib import Path
from hf_vit import finetune

def threads():
    return "".join(each.read_text() for each in Path("/proc/self/task").glob("*/comm"))

data, out, model = sys.argv[1:]
atexit.register(lambda: print("gloo at exit:", "gloo" in threads()))
folder = finetune(data, out, model=model, device="cpu", stages="probe,tune", max_steps=2)
assert (folder / "model.safetensors").exists() and "gloo" in threads()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_each_rank_has_the_model_and_leaves_no_thread_to_abort_it(tiny, colours, tmp_path):
    (tmp_path / "leaving.py").write_text(LEAVING)
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    done = python(*launch, tmp_path / "leaving.py", colours, tmp_path / "model", tiny["vit"])
    assert done.stdout.count("False") == 2 and "True" not in done.stdout
