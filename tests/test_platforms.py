"""What Windows, macOS, old GPUs and several nodes need, as far as one Linux CPU can show it."""

import multiprocessing
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, flags, picture, python
from torch.utils._python_dispatch import TorchDispatchMode

from hf_vit import Classifier, HfVitError, finetune
from hf_vit.data import augment, trivial_augment
from hf_vit.features import runtime
from hf_vit.inference.optimized.cascade import _padded
from hf_vit.train import trainer


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_no_mapped_file_is_renamed_or_deleted(trained, colours, tmp_path, monkeypatch):
    """Windows refuses both."""
    model, checked, mapped = shutil.copytree(trained, tmp_path / "m"), [], []

    def watched(change):
        def run(*paths, **options):
            maps = Path("/proc/self/maps").read_text()
            own = [str(path) for path in paths if str(path).startswith(str(tmp_path))]
            checked.extend(own)
            mapped.extend(p for p in own if f"{p}\n" in maps or f"{p}/" in maps)
            return change(*paths, **options)

        return run

    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    options = {"stages": "probe,tune,refit", "max_steps": 2, "save_steps": 1, "overwrite": True}
    for out in (tmp_path / "new", model, model, model):  # The last drops the oldest features.
        finetune(colours, out, model=model, **options)
    assert str(model / "model.safetensors") in checked and mapped == []


def test_workers_are_only_ever_forked(monkeypatch):
    monkeypatch.setattr(trainer, "core_count", lambda: 32)
    for method, workers in (("fork", 12), ("spawn", 0), ("forkserver", 0)):
        monkeypatch.setattr(multiprocessing, "get_start_method", lambda _, m=method: m)
        assert trainer.usual_workers(torch.device("cuda")) == workers


def test_output_survives_a_narrow_encoding(trained, tmp_path):
    picture().save(tmp_path / "photo.jpg")
    command = ("-m", "hf_vit", "explain", trained, "photo.jpg", "--out", "why.png")
    assert "why.png" in python(*command, env={"PYTHONIOENCODING": "cp1252"}, cwd=tmp_path).stdout


def test_threads_take_turns_on_a_device_that_needs_it(trained, monkeypatch):
    monkeypatch.setattr(runtime, "ONE_THREAD_DEVICES", {"cpu"})
    classifier, inside, crowds = Classifier.from_pretrained(trained, device="cpu"), set(), []

    def linger(*_):
        inside.add(threading.get_ident())
        time.sleep(0.02)
        crowds.append(len(inside))
        inside.remove(threading.get_ident())

    classifier.model.encoder.blocks[0].register_forward_hook(linger)
    with ThreadPoolExecutor(3) as pool:
        jobs = [classifier.answers, classifier.explain, classifier.embed] * 2
        list(pool.map(lambda job: job(picture()), jobs))
    assert set(crowds) == {1}


def test_a_warp_repeats_the_border():
    levels, warps = 255 * torch.rand(4, 3, 9, 12), torch.randn(4, 2, 3)
    grid = F.affine_grid(warps, [4, 3, 7, 8], align_corners=False)
    wanted = F.grid_sample(levels, grid, padding_mode="border", align_corners=False)
    torch.testing.assert_close(augment._warped(levels, warps, 7, 8), wanted, atol=0.01, rtol=0)


def test_trivial_augment_treats_a_batch_at_once():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            self.count += 1
            return function(*arguments, **options or {})

    kinds, counts = trivial_augment.NOTHING + 1, []
    image = (30 + 170 * torch.rand(1, 3, 64, 64, generator=torch.manual_seed(0)) ** 2).byte()
    draws = torch.full((kinds, augment.DRAWS), 0.9)
    draws[:, 10] = (torch.arange(kinds) + 0.5) / kinds
    change = augment.Augmentation(trivial=True)
    for copies in (10, 1):
        with Counting() as mode:
            levels = change(
                image.repeat(copies * kinds, 1, 1, 1), draws.repeat(copies, 1), (64, 64)
            )
        counts.append(mode.count)
    assert counts[0] <= counts[1] < 300 and len(levels.round().unique(dim=0)) == kinds
    torch.testing.assert_close(levels[-1:], image.float(), atol=0.01, rtol=0)
    torch.testing.assert_close(levels[4:5], change(image, draws[4:5], (64, 64)))


def test_a_cascade_has_few_batch_sizes_on_a_gpu():
    assert {len(_padded(torch.arange(n))) for n in range(1, 17)} == {1, 2, 4, 8, 16}
    assert _padded(torch.tensor([2, 5, 7])).tolist() == [2, 5, 7, 7]


@pytest.mark.parametrize(
    ("capability", "advice"),
    [((6, 0), "cu126"), ((7, 0), "cu126"), ((8, 9), None), ((13, 0), None)],
)
def test_a_gpu_without_kernels_is_named(capability, advice, monkeypatch, capsys):
    built = ["sm_75", "sm_86", "sm_120", "compute_120"]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: f"Tesla {capability}")
    assert runtime.choose_device().type == ("cpu" if advice else "cuda")
    if advice:
        assert advice in capsys.readouterr().err
        with pytest.raises(HfVitError, match="no kernels for the Tesla"):
            runtime.choose_device("cuda")


def test_the_gpu_that_is_named_is_the_one_checked(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(runtime, "kernel_fault", ["too old", None].__getitem__)
    assert runtime.choose_device("cuda:1") == torch.device("cuda:1")
    for name, why in {"cuda:0": "too old", "cuda:2": "no cuda:2 here"}.items():
        with pytest.raises(HfVitError, match=why):
            runtime.choose_device(name)


@pytest.mark.parametrize(
    ("message", "is_told"),
    [("The NVIDIA driver on your system is too old", True), ("Found no NVIDIA driver", False)],
)
def test_an_old_driver_is_named(message, is_told, monkeypatch, capsys):
    def fail():
        raise RuntimeError(message)

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", fail)
    assert runtime.choose_device().type == "cpu"
    assert ("Update the driver" in capsys.readouterr().err) == is_told


TWO_NODES = """
import os, sys
from pathlib import Path
from hf_vit import HfVitError, finetune
from hf_vit.data import checking
from hf_vit.train import job

data, model, root = sys.argv[1:]
rank, checked, digest_of = os.environ["RANK"], [], checking.digest_of
checking.digest_of = lambda source: checked.append(source) or digest_of(source)
job.NETWORK_DISK_SECONDS, options = 0, {"model": model, "effort": "fast", "device": "cpu"}
finetune(data, Path(root, "shared"), **options)
try:
    finetune(data, Path(root, rank), **options)
except HfVitError as error:
    Path(root, f"{rank}.txt").write_text(f"{len(checked)} {error}")
"""


def test_processes_share_the_checking_and_need_one_disk(tiny, colours, tmp_path):
    (tmp_path / "run.py").write_text(TWO_NODES)
    config = ROOT / "training/accelerate/multi_gpu.yaml"
    launch = flags(config_file=config, num_processes=2, main_process_port=29513)
    script = (tmp_path / "run.py", colours, tiny["vit"], tmp_path)
    python("-m", "accelerate.commands.launch", *launch, *script)
    for rank, images in enumerate((32, 31)):
        assert (tmp_path / f"{rank}.txt").read_text().startswith(f"{images} Not every process")
    assert (tmp_path / "shared/model.safetensors").exists() and not (tmp_path / "0.run").exists()
