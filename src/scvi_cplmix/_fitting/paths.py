"""The two ways to the coupled steps: fitting a new model, and resuming a trained one."""

from dataclasses import replace

import numpy as np
import torch

from scvi_cplmix._discovery.partition import Partition
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitting import companions, sampling, start
from scvi_cplmix._fitting.course import Course, scheduled
from scvi_cplmix._graph.prior import StatePrior
from scvi_cplmix._train.options import Options


def fit(fitted: Fitted, reader: CellReader, options: Options) -> Course:
    """The arms learn the counts, agree on the types, and start from them."""
    settings = fitted.settings
    batch_size = options.batch_size or settings.recipe.batch_size
    given = start.known_labels(fitted, reader)
    offered = sampling.training_rows(reader, given)
    rows, held_out = options.split(offered, settings.seed)
    further = np.setdiff1d(reader.dataset.distinct_rows, offered)
    fitted = replace(fitted, training_rows=rows, validation_rows=held_out)

    begun = start.fit_features(reader, rows, further, settings, given, options.show_progress)
    sample = begun.sample
    others = companions.read(fitted, reader.layout, sample.rows, sample.cells)
    fitted.progress.data_digest = reader.dataset.digest
    if not settings.recipe.guided:
        return scheduled(fitted, reader, sample, others, batch_size, None)

    neighbours = start.neighbours(reader, sample.cells.type_features)
    found = start.find_partition(reader, begun, neighbours, settings, fitted.type_rule, others)
    fitted.progress.merge_scores = found.merge_scores
    fitted.progress.merge_sides = found.merge_sides
    fitted.progress.n_types_wanted = found.n_types_wanted
    fitted.network.build(len(found.names))
    targets = torch.from_numpy(found.targets)
    course = scheduled(fitted, reader, sample, others, batch_size, targets, neighbours.cpu())
    _start_from(found, course)
    return course._replace(partition=found)


def resume(fitted: Fitted, reader: CellReader, options: Options) -> Course:
    """The codes stay as they are, and the arms are drawn to the types that they give now."""
    settings = fitted.settings
    batch_size = options.batch_size or settings.recipe.batch_size
    rows, held_out = options.split(sampling.training_rows(reader, None), settings.seed)
    fitted = replace(fitted, training_rows=rows, validation_rows=held_out)
    sample = start.read(reader, rows)
    others = companions.read(fitted, reader.layout, sample.rows, sample.cells)
    targets = None
    if settings.recipe.guided:
        targets = fitted.of_categories(sample.cells).argmax(1).expand(settings.n_arms, -1)
    return scheduled(fitted, reader, sample, others, batch_size, targets)


def _start_from(found: Partition, course: Course) -> None:
    """Set the arms of every modality in closed form."""
    schedule = course.schedule
    labels = torch.from_numpy(found.types)
    arms = schedule.mixture.arms
    targets = torch.from_numpy(found.targets)
    schedule.mixture.initialise(schedule.cells, labels, targets, schedule.shallow)
    if schedule.links is not None and isinstance(schedule.graph_prior, StatePrior):
        arms.initialise_states(schedule.cells, labels, schedule.links.unshared_covariance(arms))
    for other in course.others:
        companions.initialise(other, found)
