"""One call of `train`: from a dataset and a budget to a trained model."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from threadpoolctl import ThreadpoolController

from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitted.network import Network
from scvi_cplmix._fitting import extension, paths
from scvi_cplmix._fitting.course import Course
from scvi_cplmix._graph.prior import PairwiseStatePrior
from scvi_cplmix._io.folder import Folder
from scvi_cplmix._messages import InputError, logger, warn
from scvi_cplmix._query import adaptation, reading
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
    folder = Folder(options.checkpoint_dir) if options.checkpoint_dir else None
    is_query = bool(fitted.progress.data_digest) and not fitted.started_on(dataset)
    if is_query:
        fitted = adaptation.offshoot(fitted, dataset)
    if folder:
        folder.require_free(fitted)
    fitted = deepcopy(fitted).revised()
    if not fitted.progress.data_digest:
        fitted = replace(fitted, network=Network(fitted.schema, fitted.settings), catalogue=None)
        _run(paths.fit, fitted, fitted.reader(dataset), options, folder, deliver)
    elif not is_query:
        _run(paths.resume, fitted, fitted.reader(dataset), options, folder, deliver)
    else:
        deliver(fitted := extension.extended(fitted, reading.reader(fitted, dataset), options))
        if folder:
            folder.checkpoint(fitted)


def _run(
    path: Callable[[Fitted, CellReader, Options], Course],
    fitted: Fitted,
    reader: CellReader,
    options: Options,
    folder: Folder | None,
    deliver: Callable[[Fitted], None],
) -> None:
    """Follow a `path` to the coupled steps, and take them."""
    seed = fitted.settings.seed
    with seeded(seed), lightning.quiet(), _one_thread_pool():
        trainer = Trainer(max_epochs=-1, **NO_FILES_OR_SUMMARY | options.trainer_kwargs)
        # Processes cannot be forked from one that has used a GPU.
        reader.device = device = CPU if trainer.strategy.launcher else trainer.strategy.root_device
        with seeded(seed, device):
            course = lightning.once(trainer, partial(path, fitted, reader, options))
        reader.rna = course.fitted.network.rna
        steps_per_epoch = _set_budget(course, options, trainer)
        plan = Plan(
            course.schedule,
            learning_rate=options.plan_kwargs.get("lr", fitted.settings.recipe.learning_rate),
            seed=seed,
            validation=course.validation,
            early_stopping=options.early_stopping,
            show_progress=options.show_progress,
            after_epoch=_Checkpoints(course, folder) if folder else None,
        )
        try:
            with lightning.interruptible(trainer), seeded(seed, device):
                # Not a `range`, which Lightning cannot rebuild in a spawned process.
                trainer.fit(plan.train(), np.arange(steps_per_epoch))
        finally:
            reader.device = trainer.strategy.root_device
            course.fitted.network.eval().to(reader.device)
            deliver(fitted := course.conclude(reader))
    if trainer.is_global_zero:
        _report(fitted)


def _set_budget(course: Course, options: Options, trainer: Trainer) -> int:
    """Tell the trainer and the model how many steps to take. Returns those of one epoch."""
    schedule, progress = course.schedule, course.fitted.progress
    steps_per_pass = math.ceil(schedule.cells.n_cells / (schedule.batch_size * trainer.world_size))
    usual = math.ceil(_usual_steps(schedule) / trainer.world_size)
    n_steps = options.budget(schedule.mixture.recipe, progress.steps_left, steps_per_pass, usual)
    trainer.fit_loop.epoch_loop.max_steps = n_steps
    progress.steps_planned = progress.steps_done + n_steps
    return steps_per_pass if options.max_epochs else STEPS_PER_EPOCH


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


def _report(fitted: Fitted) -> None:
    """Say in words how the run ended."""
    settings = fitted.settings
    progress = fitted.progress
    n_found = sum(node.was_type for node in fitted.types.tree.nodes.values())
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
    """Saves the model now and then."""

    def __init__(self, course: Course, folder: Folder):
        self.course = course
        self.folder = folder
        self.due = 0.0

    def __call__(self) -> None:
        if time.monotonic() >= self.due or not self.course.fitted.progress.steps_left:
            usable = self.course.conclude(None)
            try:
                self.folder.checkpoint(usable)
            except InputError as error:  # someone has saved there since the run began
                warn(f"Training goes on without a checkpoint. {error}")
            self.due = time.monotonic() + SECONDS_PER_CHECKPOINT
