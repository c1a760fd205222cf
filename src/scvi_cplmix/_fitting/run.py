"""One call of `train`: from a dataset and a budget to a trained model."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from threadpoolctl import ThreadpoolController

from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._discovery.partition import Partition
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitted.network import Network
from scvi_cplmix._fitting import companions, sampling, start
from scvi_cplmix._fitting.cataloguing import catalogued
from scvi_cplmix._fitting.companions import OtherModality
from scvi_cplmix._graph.prior import Links, PairwiseStatePrior, StatePrior
from scvi_cplmix._io.folder import Folder
from scvi_cplmix._messages import InputError, logger, warn
from scvi_cplmix._query.adaptation import adapt
from scvi_cplmix._seeding import CPU, seeded
from scvi_cplmix._train import lightning
from scvi_cplmix._train.options import Options
from scvi_cplmix._train.plan import Plan
from scvi_cplmix._train.schedule import Schedule

STEPS_PER_EPOCH = 50
MIN_STEPS, MAX_STEPS = 40, 150
PAIRWISE_EFFORT = 5
"""The correlations of pairs have no closed form to start from, so they need more steps."""
SECONDS_PER_CHECKPOINT = 60
NO_FILES_OR_SUMMARY: dict[str, Any] = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False
)


def train(
    fitted: Fitted, dataset: Dataset, options: Options, deliver: Callable[[Fitted], None]
) -> None:
    """Train a copy of `fitted`, and `deliver` it. A run that stops early delivers a usable one."""
    settings, recipe = fitted.settings, fitted.settings.recipe
    folder = Folder(options.checkpoint_dir) if options.checkpoint_dir else None
    if folder:
        folder.require_free(fitted)
    fitted = deepcopy(fitted).revised()
    is_new = not fitted.progress.data_digest
    if is_new:
        fitted = replace(fitted, network=Network(fitted.schema, settings), catalogue=None)
    reader = fitted.reader(dataset)
    if not is_new and not fitted.started_on(dataset):
        deliver(adapt(fitted, reader))
        return
    batch_size = options.batch_size or recipe.batch_size

    with seeded(settings.seed), lightning.quiet(), _one_thread_pool():
        trainer = Trainer(max_epochs=-1, **NO_FILES_OR_SUMMARY | options.trainer_kwargs)
        # Processes cannot be forked from one that has used a GPU.
        reader.device = device = CPU if trainer.strategy.launcher else trainer.strategy.root_device
        with seeded(settings.seed, device):
            fitted, run, schedule = lightning.once(
                trainer, partial(_prepare, fitted, reader, options, batch_size)
            )
        reader.rna, progress = fitted.network.rna, fitted.progress
        steps_per_pass = math.ceil(len(run.sample.rows) / (batch_size * trainer.world_size))
        usual = math.ceil(_usual_steps(schedule) / trainer.world_size)
        n_steps = options.budget(recipe, progress.steps_left, steps_per_pass, usual)
        trainer.fit_loop.epoch_loop.max_steps = n_steps
        progress.steps_planned = progress.steps_done + n_steps
        plan = Plan(
            schedule,
            learning_rate=options.plan_kwargs.get("lr", recipe.learning_rate),
            seed=settings.seed,
            validation=run.validation,
            early_stopping=options.early_stopping,
            show_progress=options.show_progress,
            after_epoch=_Checkpoints(fitted, run, schedule, folder) if folder else None,
        )
        try:
            with lightning.interruptible(trainer), seeded(settings.seed, device):
                # Not a `range`, which Lightning cannot rebuild in a spawned process.
                trainer.fit(
                    plan.train(),
                    np.arange(steps_per_pass if options.max_epochs else STEPS_PER_EPOCH),
                )
        finally:
            reader.device = trainer.strategy.root_device
            fitted.network.eval().to(reader.device)
            deliver(fitted := run.conclude(fitted, schedule, reader))
    if trainer.is_global_zero:
        _report(fitted)


class _Run(NamedTuple):
    """What a model's catalogue is made from, besides its weights."""

    sample: Sample
    partition: Partition | None
    others: list[OtherModality]
    validation: Cells | None

    def conclude(self, fitted: Fitted, schedule: Schedule, reader: CellReader | None) -> Fitted:
        """A usable model, from the weights as they stand."""
        if schedule.links is not None and isinstance(schedule.graph_prior, StatePrior):
            schedule.graph_prior.judge(fitted.mixture, schedule.links)
        cells = self.sample.cells
        if self.others:
            cells = cells._replace(evidence=torch.zeros(cells.n_cells, fitted.mixture.arms.n_types))
        for other in self.others:
            companions.conclude(fitted, cells, other, self.partition)
            cells.evidence[other.present] += other.companion.weight * other.companion.log_odds(
                other.cells
            )
        if reader is not None:
            reader.evidence = fitted.evidence(reader.dataset)
        return catalogued(fitted, self.sample._replace(cells=cells), self.partition, reader)


def _prepare(
    fitted: Fitted,
    reader: CellReader,
    options: Options,
    batch_size: int,
) -> tuple[Fitted, _Run, Schedule]:
    """The cells and the schedule. A first run also fits the features and starts the arms."""
    settings, network, progress, is_new = (
        fitted.settings,
        fitted.network,
        fitted.progress,
        fitted.catalogue is None,
    )
    given = start.known_labels(fitted, reader)
    offered = sampling.training_rows(reader, given)
    rows, held_out = options.split(offered, settings.seed)
    if is_new:
        further = np.setdiff1d(reader.dataset.distinct_rows, offered)
        begun = start.fit_features(reader, rows, further, settings, given, options.show_progress)
    sample = begun.sample if is_new else start.read(reader, rows)
    others, cells = companions.read(fitted, reader.layout, sample.rows, sample.cells), sample.cells
    partition = targets = neighbours = None
    if is_new:
        progress.data_digest = reader.dataset.digest
    if is_new and settings.recipe.guided:
        neighbours = start.neighbours(reader, cells.type_features)
        partition = start.find_partition(reader, begun, neighbours, settings, others)
        progress.merge_scores, progress.merge_sides = partition.merge_scores, partition.merge_sides
        progress.n_types_wanted = partition.n_types_wanted
        targets, labels = torch.from_numpy(partition.targets), torch.from_numpy(partition.types)
        neighbours = neighbours.cpu()
        network.build(len(partition.names))
        network.mixture.initialise(cells, labels, targets)
    elif settings.recipe.guided:
        targets = fitted.of_categories(cells).argmax(1).expand(settings.n_arms, -1)
    links = None if network.graph_prior is None else _links(reader)
    if partition is not None and links is not None and isinstance(network.graph_prior, StatePrior):
        network.mixture.arms.initialise_states(
            cells, labels, links.unshared_covariance(network.mixture.arms)
        )
    schedule = Schedule(
        network.mixture,
        cells,
        progress,
        batch_size,
        targets,
        neighbours,
        network.graph_prior,
        links,
    )
    for other in others:
        present = torch.from_numpy(other.present)
        if partition is not None:
            companions.initialise(other, partition)
        own_targets = None if targets is None else targets[:, present]
        schedule.add(
            Schedule(other.companion.mixture, other.cells, progress, batch_size, own_targets),
            cells.take(present),
        )
    validation = reader.collect(held_out)[1] if len(held_out) else None
    fitted = replace(fitted, training_rows=rows, validation_rows=held_out)
    return fitted, _Run(sample, partition, others, validation), schedule


def _usual_steps(schedule: Schedule) -> int:
    """One pass over the cells, within bounds. By then a guided start's labels have settled."""
    recipe, prior, n_steps = schedule.mixture.recipe, schedule.graph_prior, MAX_STEPS
    if recipe.guided and prior is None:
        n_steps = min(max(schedule.cells.n_cells // schedule.batch_size, MIN_STEPS), MAX_STEPS)
    effort = PAIRWISE_EFFORT if isinstance(prior, PairwiseStatePrior) else 1
    return effort * (recipe.n_steps or n_steps)


def _one_thread_pool() -> AbstractContextManager[Any]:
    """NumPy's own threads spin after each small product, and would take the cores from torch's."""
    return ThreadpoolController().select(prefix="libscipy_openblas").limit(limits=1)


def _links(reader: CellReader) -> Links | None:
    if reader.layout.graph is None:
        return None
    from scvi_cplmix._graph.forests import forest_weights  # only graphs need its compiler

    rows, cells = reader.collect(np.arange(reader.dataset.n_cells))
    weights = forest_weights(reader.layout.graph[rows][:, rows])
    return Links(cells, weights) if weights.nnz else None


def _report(fitted: Fitted) -> None:
    """Say in words how the run ended."""
    settings, progress, n_found = fitted.settings, fitted.progress, len(set(fitted.types.ids))
    if progress.steps_left:
        warn(
            f"Training stopped after {progress.steps_done} of {progress.steps_planned} steps. "
            "The model is usable, and `train()` goes on from here."
        )
    elif n_found < (settings.n_types or 0):
        warn(
            f"The model collapsed: only {n_found} of the {settings.n_types} types hold cells. "
            "The data may hold fewer, or the coupling may outweigh the reconstruction. Ask for "
            "fewer types, lower `coupling_weight`, or use the default recipe."
        )
    elif settings.n_types is None and progress.n_types_wanted >= settings.max_types:
        warn(
            f"The run ended at the ceiling of {settings.max_types} types, and the data hold "
            f"{progress.n_types_wanted} or more. Raise `max_types` to find them all."
        )
    else:
        logger.info(f"Found {n_found} type{'s' * (n_found > 1)}.")


class _Checkpoints:
    """Saves the model now and then. It holds no AnnData, so that it can go to another process."""

    def __init__(self, fitted: Fitted, run: _Run, schedule: Schedule, folder: Folder):
        self.fitted, self.run, self.schedule, self.folder = fitted, run, schedule, folder
        self.due = 0.0

    def __call__(self) -> None:
        if time.monotonic() >= self.due or not self.fitted.progress.steps_left:
            usable = self.run.conclude(self.fitted, self.schedule, None)
            try:
                self.folder.checkpoint(usable)
            except InputError as error:  # someone has saved there since the run began
                warn(f"Training goes on without a checkpoint. {error}")
            self.due = time.monotonic() + SECONDS_PER_CHECKPOINT
