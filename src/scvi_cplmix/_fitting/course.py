"""What a run has at hand when its coupled steps begin, and how it makes a model of their result."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitting import companions, thinning
from scvi_cplmix._fitting.calibration import Trial
from scvi_cplmix._fitting.cataloguing import catalogued
from scvi_cplmix._fitting.companions import OtherModality
from scvi_cplmix._graph.prior import Links, StatePrior
from scvi_cplmix._train.reconstruction import Counts, Validation
from scvi_cplmix._train.schedule import Schedule


class Course(NamedTuple):
    """It holds no AnnData, so that it can go to another process."""

    fitted: Fitted
    sample: Sample
    others: list[OtherModality]
    schedule: Schedule
    validation: Validation | None
    trial: Trial | None = None
    """Only a run that found the types has one."""

    def conclude(self, reader: CellReader | None) -> Fitted:
        """A usable model, from the weights as they stand."""
        fitted, cells, schedule = self.fitted, self.sample.cells, self.schedule
        if schedule.links is not None and isinstance(schedule.graph_prior, StatePrior):
            schedule.graph_prior.judge(fitted.mixture, schedule.links)
        trial = self.trial
        for other in self.others:
            companions.conclude(fitted, cells, other, trial and trial.partition)
            evidence = torch.zeros(cells.n_cells, fitted.mixture.arms.n_types)
            evidence[other.present] = other.companion.weight * other.companion.log_odds(other.cells)
            cells = cells.with_evidence(evidence)
            trial = trial and trial.with_evidence(evidence)
        if reader is not None:
            reader.evidence = fitted.evidence(reader.dataset)
        return catalogued(fitted, self.sample._replace(cells=cells), trial, reader)


def scheduled(
    fitted: Fitted,
    reader: CellReader,
    sample: Sample,
    others: list[OtherModality],
    batch_size: int,
    targets: Tensor | None,
    neighbours: Tensor | None = None,
) -> Course:
    """The course of arms that are drawn to `targets`: arms by cells, with -1 for none."""
    network, progress, cells = fitted.network, fitted.progress, sample.cells
    schedule = Schedule(
        network.mixture,
        cells,
        progress,
        batch_size,
        targets,
        neighbours,
        network.graph_prior,
        links=None if network.graph_prior is None else _links(reader),
        counts=Counts.of(network, reader, sample),
        shallow=thinning.shallow_features(reader, sample) if thinning.can_thin(reader) else None,
    )
    for other in others:
        present = torch.from_numpy(other.present)
        own_targets = None if targets is None else targets[:, present]
        own = Schedule(other.companion.mixture, other.cells, progress, batch_size, own_targets)
        schedule.add(own, cells.take(present))
    return Course(fitted, sample, others, schedule, _validation(fitted, reader))


def _validation(fitted: Fitted, reader: CellReader) -> Validation | None:
    rows = fitted.validation_rows
    if rows is None or not len(rows):
        return None
    held_out = reader.sample(rows)
    return Validation(held_out.cells, Counts.of(fitted.network, reader, held_out))


def _links(reader: CellReader) -> Links | None:
    if reader.layout.graph is None:
        return None
    from scvi_cplmix._graph.forests import forest_weights  # only graphs need its compiler

    rows, cells = reader.collect(np.arange(reader.dataset.n_cells))
    weights = forest_weights(reader.layout.graph[rows][:, rows])
    return Links(cells, weights) if weights.nnz else None
