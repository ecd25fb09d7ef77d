"""How quickly `hf-vit teach` answers, and how far its order saves labels: teaching.py [WORD ...]

`order` labels the training split from two images a class, and scores the test split. `waits` times
the app on 2,000 images. `http` times the demo's plain endpoint.
"""

import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from common import VIT_S, data_folder, header, hf_vit, row  # isort: skip

import httpx
import numpy as np
import psutil

from hf_vit import Classifier
from hf_vit.data.checking import digest_of
from hf_vit.data.examples import Example
from hf_vit.data.files import File
from hf_vit.demo.teach.cards import Cards
from hf_vit.demo.teach.lesson import Lesson
from hf_vit.demo.teach.server import opened

OFFERED, RANDOM, SEEDS, CLIENTS = 180, 300, 3, 8


def class_of(example: Example) -> str:
    return Path(example.source.name).parent.name


def accuracy(lesson: Lesson, test: list[Example]) -> float:
    fit = lesson.fit()
    said = [fit.data.labels[n] for n in fit.head(fit.features(test)).argmax(1)]
    return np.mean(np.array(said) == list(map(class_of, test)))


def accuracies(lesson: Lesson, test: list[Example], seed: int) -> list[float]:
    """In the offered order, and then for each number of random labels."""
    truth = {digest: class_of(each) for digest, each in lesson.state.unlabelled.items()}

    def label(digests: list[bytes]) -> None:
        lesson.label({digest: truth[digest] for digest in digests})

    shuffled = random.Random(seed).sample(sorted(truth), len(truth))
    by_class = ([d for d in shuffled if truth[d] == name][:2] for name in set(truth.values()))
    label(first := [digest for own in by_class for digest in own])
    rest, by_chance = [digest for digest in shuffled if digest not in first], []
    for count in (OFFERED, RANDOM):
        label(rest[: count - len(first)])
        by_chance.append(accuracy(lesson, test))
        lesson.undo()
    while (left := OFFERED - len(lesson.state.labelled)) > 0:
        label([bytes.fromhex(card["digest"]) for card in Cards(lesson).unlabelled()[:left]])
    as_offered = accuracy(lesson, test)
    while lesson.undo():
        pass
    return [as_offered, *by_chance]


def order(scratch: Path) -> None:
    header(["Data", f"{OFFERED} as offered", f"{OFFERED} at random", f"{RANDOM} at random"])
    for name in ("trashnet", "signs"):
        files = [File(str(file), str(file)) for file in data_folder().glob(f"{name}/test/*/*")]
        test = [Example(file, digest=digest_of(file)) for file in files]
        with opened(scratch / name, None, [data_folder() / name / "train"]) as lesson:
            results = [accuracies(lesson, test, seed) for seed in range(SEEDS)]
        row(name, *(f"{each:.1%}" for each in np.mean(results, 0)))


@contextmanager
def serving(*words: object) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [sys.executable, "-m", "hf_vit", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"http://127\S+", process.stdout.readline())[0]
            yield httpx.Client(base_url=address, timeout=120), psutil.Process(process.pid)
        finally:
            process.terminate()


def waits(scratch: Path) -> None:
    hf_vit(
        "train",
        data_folder() / "dogs_vs_cats/train.zip",
        "--effort",
        "fast",
        "--out",
        scratch / "m",
    )
    with serving("teach", scratch / "m") as (client, _):
        start = time.perf_counter()
        client.get("/"), client.get("/summary")
        cards = client.get("/review").json()
        for image in (each for card in cards for each in (card, *card["nearest"])):
            client.get(f"/picture/{image['digest']}").raise_for_status()
        print(f"\nThe first page of {len(cards)} cards: {time.perf_counter() - start:.2f} s")
        for card in cards:
            client.get(f"/overlay/{card['digest']}").raise_for_status()
        print(f"With all its overlays: {time.perf_counter() - start:.2f} s")
        seconds = []
        for card in cards[:5]:
            start, other = time.perf_counter(), {"cat": "dog", "dog": "cat"}[card["label"]]
            client.post("/label", json={"labels": {card["digest"]: other}})
            client.get("/summary").raise_for_status()
            seconds.append(time.perf_counter() - start)
        print(f"From a correction to its accuracy: {max(seconds):.2f} s at most")


def http(scratch: Path) -> None:
    files = sorted((data_folder() / "unlabelled").glob("*.jpg"))[:160]
    classifier = Classifier.from_pretrained(VIT_S)
    header(["Round", "`Classifier`, images/s", f"{CLIENTS} clients", "Share", "The server's MB"])
    with serving("demo", VIT_S) as (client, server), ThreadPoolExecutor(CLIENTS) as clients:

        def post(file: Path) -> None:
            client.post("/classify", files={"image": file.read_bytes()}).raise_for_status()

        for turn in range(3):
            rates = []
            for run in (lambda: classifier.answers(files), lambda: list(clients.map(post, files))):
                start = time.perf_counter()
                run()
                rates.append(len(files) / (time.perf_counter() - start))
            memory = server.memory_info().rss >> 20
            row(turn + 1, *(f"{each:.1f}" for each in rates), f"{rates[1] / rates[0]:.0%}", memory)


if __name__ == "__main__":
    parts = [each for each in (order, waits, http) if each.__name__ in sys.argv]
    with tempfile.TemporaryDirectory() as temporary:
        for part in parts or (order, waits, http):
            part(Path(temporary))
