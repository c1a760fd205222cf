"""What known labels add to the start of training.

The user's types need not lie along the gaps of the codes, and a rare one may have no axis among
them. So the arms start from borders that were fitted to the labels, and the genes get a say.
"""

import torch
from torch import Tensor

from scvi_cplmix._discovery.discriminant import direction, logistic_regression
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.gene_classifier import GeneClassifier
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitting.calibration import Trial
from scvi_cplmix._nn.arms import Arms
from scvi_cplmix._nn.linear_arms import LinearArms

GENE_WEIGHT = 0.04
"""Of the genes' log-odds, which count each gene as new evidence although the codes repeat it."""
SPREAD_FLOOR = 0.05


def start_arms(arms: Arms, cells: Cells, shallow: Tensor | None, targets: Tensor) -> None:
    """Set each arm's q(c|x) to a logistic regression of its own `targets`."""
    assert isinstance(arms, LinearArms)  # labels need a guided recipe
    views = [cells.type_features] if shallow is None else [cells.type_features, shallow]
    features = direction(torch.cat(views))
    weight, bias = logistic_regression(features, targets.repeat(1, len(views)), arms.n_types)
    arms.type_encoder.start_from(weight, bias)


def with_genes(
    reader: CellReader, sample: Sample, faint: Sample, trial: Trial
) -> tuple[Sample, Trial]:
    """Give the reader a classifier of the types by their genes, and the cells its evidence."""
    found = trial.partition
    types = torch.from_numpy(found.types)
    expression = reader.expression_of(sample)
    spread, mean = torch.std_mean(expression, 0)
    classifier = GeneClassifier()
    points = classifier.fit_space(expression, types, mean, 1 / (spread + SPREAD_FLOOR))
    # The log-odds go with the square of this unit.
    classifier.spread /= GENE_WEIGHT**0.5
    points *= GENE_WEIGHT**0.5
    classifier.fit_centres(points, types)
    reader.rna.gene_classifier = classifier

    copies = classifier.points(reader.expression_of(faint))
    of_cells, of_copies = (torch.zeros(len(x), len(found.names)) for x in (points, copies))
    for is_unseen in torch.from_numpy(found.unseen):
        without = GeneClassifier()
        without.fit_centres(points[~is_unseen], types[~is_unseen], len(found.names))
        of_cells[is_unseen] = without.logits(points[is_unseen])
        is_copy = is_unseen[trial.copied]
        of_copies[is_copy] = without.logits(copies[is_copy])
    cells = sample.cells
    trial = trial._replace(
        cells=cells.with_evidence(of_cells), faint=faint.cells.with_evidence(of_copies)
    )
    return sample._replace(cells=cells.with_evidence(classifier.logits(points))), trial
