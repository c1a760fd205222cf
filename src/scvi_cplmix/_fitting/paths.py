"""The two ways to the coupled steps: fitting a new model, and resuming a trained one."""

from copy import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from scvi_cplmix._discovery.partition import Partition, repeats_within
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitting import companions, sampling, start, supervision, thinning
from scvi_cplmix._fitting.calibration import Trial
from scvi_cplmix._fitting.companions import OtherModality
from scvi_cplmix._fitting.course import Course, scheduled
from scvi_cplmix._fitting.division import Divider
from scvi_cplmix._fitting.scouting import Chart, scout
from scvi_cplmix._graph.prior import StatePrior
from scvi_cplmix._train.options import Options


def fit(fitted: Fitted, reader: CellReader, options: Options) -> Course:
    """The arms learn the counts, agree on the types, and start from them."""
    settings = fitted.settings
    batch_size = options.batch_size or settings.recipe.batch_size
    given = start.known_labels(fitted, reader)
    offered, chart = _offered(fitted, reader, given)
    rows, held_out = options.split(offered, settings.seed)
    further = np.setdiff1d(reader.dataset.distinct_rows, offered)
    fitted = replace(fitted, training_rows=rows, validation_rows=held_out)

    begun = start.fit_features(reader, rows, further, settings, given, options.show_progress)
    sample = begun.sample
    others = companions.read(fitted, reader.layout, sample.rows, sample.cells)
    fitted.progress.data_digest = reader.dataset.digest
    reader.enrol(era=0)
    if not settings.recipe.guided:
        return scheduled(fitted, reader, sample, others, batch_size, None)

    neighbours = start.neighbours(reader, sample.cells.type_features)
    found, sample = _types(fitted, reader, begun, neighbours, others, chart)
    fitted.progress.merge_scores = found.merge_scores
    fitted.progress.merge_sides = found.merge_sides
    fitted.progress.n_types_wanted = found.n_types_wanted
    fitted.network.build(len(found.names))
    targets = torch.from_numpy(found.targets)
    trial = Trial(found, sample.cells, None, torch.zeros(0, dtype=torch.long))
    if thinning.can_thin(reader):
        faint, copied = thinning.faint_copies(reader, sample)
        trial = Trial(found, sample.cells, faint.cells, copied)
        if sample.labels is not None and not others:
            sample, trial = supervision.with_genes(reader, sample, faint, trial)
    course = scheduled(fitted, reader, sample, others, batch_size, targets, neighbours.cpu())
    _start_from(found, course)
    return course._replace(trial=trial)


def resume(fitted: Fitted, reader: CellReader, options: Options) -> Course:
    """The codes stay as they are, and the arms are drawn to the types that they give now."""
    settings = fitted.settings
    batch_size = options.batch_size or settings.recipe.batch_size
    offered = reader.training_rows()
    if len(offered) < len(reader.dataset.distinct_rows):
        # The earlier sample has the rare types.
        earlier = [x for x in (fitted.training_rows, fitted.validation_rows) if x is not None]
        offered = np.unique(np.concatenate([offered, *earlier]))
    rows, held_out = options.split(offered, settings.seed)
    fitted = replace(fitted, training_rows=rows, validation_rows=held_out)
    rna_only = copy(reader)
    rna_only.evidence = None  # the run works out anew what other modalities say
    sample = start.read(rna_only, rows)
    others = companions.read(fitted, reader.layout, sample.rows, sample.cells)
    targets = None
    if settings.recipe.guided:
        cells = reader.with_evidence(sample.cells, sample.rows)
        targets = fitted.of_categories(cells).argmax(1).expand(settings.n_arms, -1)
    return scheduled(fitted, reader, sample, others, batch_size, targets)


def _offered(
    fitted: Fitted, reader: CellReader, labels: pd.Categorical | None
) -> tuple[np.ndarray, Chart | None]:
    """All distinct cells, or a sample with some of each island and label; and then its chart."""
    rows = reader.training_rows()
    distinct = reader.dataset.distinct_rows
    if len(rows) == len(distinct):
        return rows, None
    chart = None
    if not reader.is_smoothed:
        chart = scout(reader, fitted.schema, fitted.settings, rows)
        rows = sampling.with_islands(rows, chart)
    if labels is not None:
        return sampling.with_labels(rows, labels, distinct), None
    return rows, chart


def _types(
    fitted: Fitted,
    reader: CellReader,
    begun: start.Start,
    neighbours: torch.Tensor,
    others: list[OtherModality],
    chart: Chart | None,
) -> tuple[Partition, Sample]:
    """The arms' partition with any further islands, and the sample as the model now reads it."""
    settings = fitted.settings
    sample = begun.sample
    arguments = reader, begun, neighbours, settings, fitted.type_rule, others
    if chart is None or settings.n_types is not None:
        return start.find_partition(*arguments), sample
    divider = Divider(reader, sample, chart, settings.max_types)
    found = start.find_partition(*arguments, divider)
    found.n_types_wanted = max(found.n_types_wanted, divider.n_types_wanted)
    if divider.classifier is None:
        return found, sample
    reader.rna.gene_classifier = divider.classifier
    # Whether a cell lies on its island is not for the arms to repeat.
    found.repeats = repeats_within(found, divider.classifier.islands.numpy())
    evidence = divider.classifier.evidence(reader.expression_of(sample))
    return found, sample._replace(cells=sample.cells._replace(evidence=evidence))


def _start_from(found: Partition, course: Course) -> None:
    """Set the arms of every modality in closed form."""
    schedule = course.schedule
    labels = torch.from_numpy(found.types)
    arms = schedule.mixture.arms
    targets = torch.from_numpy(found.targets)
    schedule.mixture.initialise(schedule.cells, labels, targets, schedule.shallow)
    if course.sample.labels is not None:
        supervision.start_arms(arms, schedule.cells, schedule.shallow, targets)
    if schedule.links is not None and isinstance(schedule.graph_prior, StatePrior):
        arms.initialise_states(schedule.cells, labels, schedule.links.unshared_covariance(arms))
    for other in course.others:
        companions.initialise(other, found)
