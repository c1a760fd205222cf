"""One call of `train`: from a dataset and a budget to a trained model."""

import math
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from scvi_cplmix import _saving
from scvi_cplmix._config import MIN_CELLS, MIN_TYPE_SIZE
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.catalogue import Catalogue
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._graph.prior import Links
from scvi_cplmix._messages import InputError, logger, warn
from scvi_cplmix._seeding import CPU, seeded
from scvi_cplmix._train import lightning
from scvi_cplmix._train.options import Options
from scvi_cplmix._train.plan import Plan
from scvi_cplmix._train.schedule import Schedule

STEPS_PER_EPOCH = 50
SECONDS_PER_CHECKPOINT = 60
NO_FILES_OR_SUMMARY: dict[str, Any] = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False
)


def train(
    fitted: Fitted, reader: CellReader, options: Options, deliver: Callable[[Fitted], None]
) -> None:
    """Train a copy of `fitted`, and `deliver` it. A run that stops early delivers a usable one."""
    settings, recipe = fitted.settings, fitted.settings.recipe
    rows, held_out = options.split(reader.training_rows(), settings.seed)
    fitted = replace(deepcopy(fitted), training_rows=rows, validation_rows=held_out)
    reader, progress = fitted.reader(reader.dataset), fitted.progress
    batch_size = options.batch_size or recipe.batch_size
    steps_per_pass = math.ceil(len(rows) / batch_size)
    n_steps = options.budget(recipe, progress.steps_left, steps_per_pass)
    epoch = steps_per_pass if options.max_epochs else STEPS_PER_EPOCH

    with seeded(settings.seed), lightning.quiet():
        trainer = Trainer(
            max_steps=n_steps, max_epochs=-1, **NO_FILES_OR_SUMMARY | options.trainer_kwargs
        )
        schedule = _schedule(fitted, reader, rows, batch_size)
        progress.steps_planned = progress.steps_done + n_steps
        cells, was_final, folder = schedule.cells, schedule.types_are_final, options.checkpoint_dir
        plan = Plan(
            schedule,
            learning_rate=options.plan_kwargs.get("lr", recipe.learning_rate),
            seed=settings.seed,
            validation=reader.collect(held_out)[1] if len(held_out) else None,
            early_stopping=options.early_stopping,
            show_progress=options.show_progress,
            after_epoch=_Checkpoints(fitted, cells, Path(folder)) if folder else None,
        )
        # Processes cannot be forked from one that has used a GPU.
        device = CPU if trainer.strategy.launcher else trainer.strategy.root_device
        try:
            with lightning.interruptible(trainer), seeded(settings.seed, device):
                # Not a `range`, which Lightning cannot rebuild in a spawned process.
                trainer.fit(plan.train(), np.arange(epoch))
        finally:
            fitted.network.eval().move(trainer.strategy.root_device)
            deliver(fitted := _catalogued(fitted, cells, reader, keep_names=was_final))
    if trainer.is_global_zero:
        _report(fitted)


def _schedule(fitted: Fitted, reader: CellReader, rows: np.ndarray, batch_size: int) -> Schedule:
    settings = fitted.settings
    if not fitted.progress.started:
        reader.fit(rows)
    cells = reader.collect(rows)[1]
    if cells.n_cells < max(MIN_CELLS, MIN_TYPE_SIZE * (settings.n_types or 0)):
        raise InputError(
            f"Only {cells.n_cells} cells are left to train on, and each type needs "
            f"{MIN_TYPE_SIZE}. Pass more cells, or lower `n_types`."
        )
    return Schedule(
        fitted.mixture,
        cells,
        fitted.progress,
        n_types=settings.n_types,
        max_types=settings.max_types,
        batch_size=batch_size,
        graph_prior=fitted.network.graph_prior,
        links=None if fitted.network.graph_prior is None else _links(reader),
    )


def _links(reader: CellReader) -> Links | None:
    if reader.layout.graph is None:
        return None
    from scvi_cplmix._graph.forests import forest_weights  # only graphs need its compiler

    rows, cells = reader.collect(np.arange(reader.dataset.n_cells))
    weights = forest_weights(reader.layout.graph[rows][:, rows])
    return Links(cells, weights) if weights.nnz else None


@seeded(0)
def _catalogued(
    fitted: Fitted, cells: Cells, reader: CellReader | None, *, keep_names: bool
) -> Fitted:
    """With a catalogue of the types as they stand, which makes the model usable."""
    mixture = fitted.mixture
    is_exact = fitted.settings.n_types is not None and fitted.progress.revised
    catalogue = Catalogue.compile(mixture, cells, keep_all=is_exact)
    if reader is not None and reader.dataset.n_cells > cells.n_cells:
        sizes = torch.zeros_like(catalogue.sizes)
        for _, part in reader.chunks(np.arange(reader.dataset.n_cells)):
            types = catalogue.probabilities(mixture.type_probabilities(part)).argmax(1)
            sizes += types.bincount(minlength=len(sizes))
        catalogue = catalogue.ordered_by(sizes)
    if keep_names and fitted.catalogue is not None:
        catalogue.inherit_names(fitted.catalogue)
    return replace(fitted, catalogue=catalogue)


def _report(fitted: Fitted) -> None:
    """Say in words how the run ended."""
    settings, progress, n_found = fitted.settings, fitted.progress, len(fitted.types.leaf_names)
    if progress.steps_left:
        unrevised = settings.recipe.guided and not progress.revised
        warn(
            f"Training stopped after {progress.steps_done} of {progress.steps_planned} steps. "
            + "The labels are still finer than types. " * unrevised
            + "The model is usable, and `train()` goes on from here."
        )
    elif n_found < (settings.n_types or 0):
        warn(
            f"The model collapsed: only {n_found} of the {settings.n_types} types hold cells. "
            "Ask for fewer types, or use the default recipe."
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

    def __init__(self, fitted: Fitted, cells: Cells, folder: Path):
        self.fitted, self.cells, self.folder = fitted, cells, folder
        self.keep_names, self.due = fitted.progress.revised, 0.0

    def __call__(self) -> None:
        if time.monotonic() >= self.due or not self.fitted.progress.steps_left:
            usable = _catalogued(self.fitted, self.cells, None, keep_names=self.keep_names)
            _saving.save(usable, self.folder, "", True, None, {})
            self.due = time.monotonic() + SECONDS_PER_CHECKPOINT
