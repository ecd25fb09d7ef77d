"""A run on bags: slides or patients that have one label each, and many tiles."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from hf_vit.console import say
from hf_vit.data.catalog import Catalog
from hf_vit.data.examples import Example
from hf_vit.data.slides.bags import digests_of, tiles_of
from hf_vit.data.splits import assign_folds, connected
from hf_vit.errors import HfVitError
from hf_vit.features.kept import ReadOut, candidate_read_outs
from hf_vit.features.store import Features
from hf_vit.heads.bag_probe import BagHead, select_bag_head
from hf_vit.heads.task import MULTI_LABEL, Targets
from hf_vit.heads.verdicts import Familiarity, Verdicts, probability_floor
from hf_vit.reports import audit
from hf_vit.reports.scoring import Scored, share_a_group
from hf_vit.train.assessment import Assessment, UserSplit, run_metrics, scored_from
from hf_vit.train.copies import LARGEST_UNIT, largest_unit, mark
from hf_vit.train.earlier import Earlier
from hf_vit.train.features import features_of
from hf_vit.train.finish import write_results
from hf_vit.train.job import Job
from hf_vit.train.probe import Probed
from hf_vit.train.source import DataSource
from hf_vit.train.stages import Run
from hf_vit.train.trained import HeldOut, Trained
from hf_vit.train.training_set import TrainingSet
from hf_vit.weights.load import Loaded

TILES_MEASURED = 8192  # for the verdicts


def _tiles(bags: list[Example]) -> list[Example]:
    return [tile for bag in bags for tile in tiles_of(bag)]


def _keep_sharers_together(bags: list[Example]) -> list[str]:
    """Bags that have a tile in common stay in one fold. Returns a warning where they cannot."""
    first_bag, links = dict[bytes, int](), set[tuple[int, int]]()
    for place, bag in enumerate(bags):
        owners = Counter(first_bag.setdefault(tile.digest, place) for tile in tiles_of(bag))
        # One alone is as likely to be a blank tile.
        links |= {(owner, place) for owner, count in owners.items() if owner != place and count > 1}
    numbers: list[int | None] = [None] * len(bags)
    for number, members in enumerate(connected(len(bags), sorted(links)), 1):
        for member in members if len(members) > 1 else ():
            numbers[member] = number
    if not links or largest_unit(bags, numbers) <= max(2, LARGEST_UNIT * len(bags)):
        mark(bags, numbers)
        return []
    return [
        "The same tiles lie in so many bags that they cannot be kept on one side, so held-out "
        "figures may be too high."
    ]


def _verdicts(
    features: Features, halves: np.ndarray, scored: Scored | None, run: Run
) -> Verdicts | None:
    """Tiles have no labels of their own, so all count as one class. `halves` parts the bags."""
    rows = np.arange(len(features))[:: max(1, len(features) // TILES_MEASURED)]
    no_labels = Targets(MULTI_LABEL, torch.zeros(len(rows), 1).bool(), torch.ones(len(rows)), 1)
    familiarity = Familiarity.fit(features[rows], no_labels, torch.from_numpy(halves[rows]))
    if not (familiarity and scored):
        return None
    floor = probability_floor(scored.probabilities, scored.truth, run.data.task)
    return familiarity.with_floor(floor)


def _logits(fitted: BagHead, features: Features, bags: list[Example]) -> torch.Tensor:
    sizes = [len(tiles_of(bag)) for bag in bags]
    return torch.stack([fitted.pooling(own) for own in fitted.head(features).split(sizes)])


def train_on_bags(
    job: Job, base: Loaded, catalog: Catalog, earlier: Earlier, source: DataSource | None
) -> None:
    """The encoder stays frozen: a label for thousands of tiles says too little to tune it."""
    options, encoder = job.options, base.encoder
    if options.converts or not options.pretrained or encoder.config.partly_new:
        raise HfVitError("Bags need a pretrained encoder. Choose --model vit, swin or a Hub id.")
    seen = {bag.digest for bag in catalog.examples if earlier.seen & digests_of([bag])}
    earlier = replace(earlier, seen=frozenset(seen))
    data = TrainingSet(catalog, earlier, options.balance_classes)
    pool, tiles = data.pool, _tiles(data.pool)
    learnt = digests_of(pool)
    record = earlier.record._replace(digests=earlier.record.digests | learnt)
    user_split = UserSplit.of(catalog, data, record._replace(digests=record.digests | seen))
    say(f"Training on {len(tiles):,} tiles in {len(pool):,} bags, with the encoder frozen.")
    read_out: ReadOut = [r for r in candidate_read_outs(encoder) if not r.extra_pooled_blocks][-1]
    everything = tiles + _tiles(user_split.examples)
    features = features_of(job, encoder, base.preprocessing, everything, parts=read_out.parts)
    if features is None:
        return

    warnings, sizes = _keep_sharers_together(pool), [len(tiles_of(bag)) for bag in pool]
    folds = torch.tensor(assign_folds(pool, options.folds, options.seed, seen))
    own = features.read_out(read_out.parts).subset(slice(len(tiles)))
    fitted, rows, logits, losses = select_bag_head(own, sizes, data.targets(pool), folds)
    if len(rows):
        tried = ", ".join(f"{kind} {loss:.3f}" for kind, loss in sorted(losses.items()))
        say(f"Pooling by {fitted.pooling.kind}. The held-out losses are: {tried}.")
    config = read_out._asdict() | fitted.pooling.to_config()
    trained = Trained(
        data.classifier(encoder, fitted.head, **config),
        pool,
        HeldOut([pool[row] for row in rows], logits, "cross-validation", folds[rows].tolist()),
        {"trained": f"a head on the frozen encoder, with {fitted.pooling.kind} pooling"},
    )
    run = Run(
        job, data, earlier, base, None, Probed(trained, trained.model, logits), None, warnings
    )

    scored = cross_validated = scored_from(trained.held_out, data)
    verdicts = _verdicts(own, np.repeat(folds.numpy() % 2 == 0, sizes), scored, run)
    by_split = {"train": scored} if scored else {}
    if bags := user_split.examples:
        theirs = features.read_out(read_out.parts).subset(slice(len(tiles), None))
        held_out = HeldOut(bags, _logits(fitted, theirs, bags), f"{user_split.name} split")
        scored = scored_from(held_out, data)
        assert scored is not None
        scored.left_out = user_split.left_out
        scored.has_group_in_training = share_a_group(bags, pool)
        shared = (sum(tile.digest in learnt for tile in tiles_of(bag)) for bag in bags)
        scored.has_copy_in_training = np.array([count > 1 for count in shared])
        by_split[user_split.name] = scored
    doubts = (audit.wrong_labels(each, None, data.labels, data.task) for each in by_split.values())
    suspects = audit.ranked(*doubts)
    metrics = run_metrics(run, user_split, scored, cross_validated)
    metrics |= {"unit": "bags", "pooling_losses": losses}
    write_results(
        run, catalog, source, record, Assessment(scored, by_split, metrics, verdicts, suspects, [])
    )
