"""What known labels add to the start of training.

The user's types need not lie along the gaps of the codes, and a rare one may have no axis among
them. So the arms start from borders that were fitted to the labels, and the genes get a say.
"""

import torch
from torch import Tensor

from scvi_cplmix._discovery.discriminant import direction, logistic_regression
from scvi_cplmix._discovery.partition import Partition
from scvi_cplmix._features.cells import Cells
from scvi_cplmix._features.gene_classifier import GeneClassifier
from scvi_cplmix._features.reader import CellReader, Sample
from scvi_cplmix._fitting.calibration import Trial
from scvi_cplmix._nn.arms import Arms
from scvi_cplmix._nn.linear_arms import LinearArms

GENE_WEIGHT = 0.1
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
    reader: CellReader, sample: Sample, shallow: Sample, found: Partition
) -> tuple[Sample, Trial]:
    """Give the reader a classifier of the types by their genes, and the cells its evidence."""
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

    of_copies = classifier.points(reader.expression_of(shallow))
    held_out = torch.zeros(2, len(points), len(found.names))
    for is_unseen in torch.from_numpy(found.unseen):
        without = GeneClassifier()
        without.fit_centres(points[~is_unseen], types[~is_unseen], len(found.names))
        held_out[0, is_unseen] = without.logits(points[is_unseen])
        held_out[1, is_unseen] = without.logits(of_copies[is_unseen])
    trial = Trial(
        found, sample.cells.with_evidence(held_out[0]), shallow.cells.with_evidence(held_out[1])
    )
    return sample._replace(cells=sample.cells.with_evidence(classifier.logits(points))), trial
