"""Makes the arms' probabilities mean what they say."""

import torch
from torch import Tensor

from scvi_cplmix._discovery.partition import Partition
from scvi_cplmix._features.cells import Cells, group_means, group_sums
from scvi_cplmix._fitted.fitted import with_evidence
from scvi_cplmix._nn.mixture import Mixture
from scvi_cplmix._taxonomy.routing import Routing

PRIOR_CELLS = 10
LOG_RANGE = 5.0


def temperatures(mixture: Mixture, cells: Cells, partition: Partition, routing: Routing) -> Tensor:
    """For each category, the temperature at which mean probability equals success rate.

    Each cell is read by an arm that did not train on it. A cell that the user labelled succeeds
    if that arm finds the label. Any other succeeds as often as the arms' own runs put it in its
    type.
    """
    log_types = mixture.log_types_by(torch.from_numpy(partition.unseen.argmax(0)), cells)
    logits = routing.weights(with_evidence(log_types.exp(), cells.evidence)).log()
    found, n_types, pinned = logits.argmax(1), logits.shape[1], torch.from_numpy(partition.pinned)
    rates = _rates(torch.from_numpy(partition.repeats).float(), found, n_types)
    if (labelled := pinned >= 0).any():
        is_named = torch.tensor([name is not None for name in partition.names])
        rates = _rates((found == pinned)[labelled].float(), found[labelled], n_types).where(
            is_named, rates
        )
    low, high = torch.full((2, n_types), LOG_RANGE) * torch.tensor([[-0.2], [1]])
    for _ in range(12):
        middle = (low + high) / 2
        stated = (logits / middle.exp()[found, None]).softmax(1).amax(1)
        is_too_sure = group_means(stated, found, n_types) > rates
        low, high = middle.where(is_too_sure, low), high.where(is_too_sure, middle)
    return middle.exp()


def _rates(successes: Tensor, groups: Tensor, n_groups: int) -> Tensor:
    """The mean of each group, pulled towards that of all."""
    overall = (successes.sum() + 0.5) / (len(successes) + 1)
    return (group_sums(successes, groups, n_groups) + PRIOR_CELLS * overall) / (
        groups.bincount(minlength=n_groups) + PRIOR_CELLS
    )
