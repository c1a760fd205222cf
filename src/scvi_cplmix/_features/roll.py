"""Recognises the cells that a model was trained on, so that an extension leaves them alone."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from scvi_cplmix._features.cells import NEW

LARGEST_WEIGHT = 2**30


class Roll(nn.Module):
    """One number for each cell, from which its counts cannot be recovered."""

    marks: Tensor
    eras: Tensor
    """For each of the sorted marks, how often the model had been extended when it met the cell."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("marks", torch.zeros(0, dtype=torch.long))
        self.register_buffer("eras", torch.zeros(0, dtype=torch.int16))

    @property
    def era(self) -> int:
        """That of the cells that came last."""
        return int(self.eras.max()) if len(self.eras) else 0

    def enter(self, marks: np.ndarray, era: int) -> None:
        """Add cells. Those that are on the roll keep their era."""
        every, first = np.unique(np.concatenate([self.marks.numpy(), marks]), return_index=True)
        self.marks = torch.from_numpy(every)
        self.eras = torch.cat([self.eras, self.eras.new_full([len(marks)], era)])[first]

    def look_up(self, marks: np.ndarray) -> Tensor:
        """The era of each cell, or `NEW`."""
        if not len(self.marks):
            return torch.full([len(marks)], NEW)
        sought = torch.from_numpy(marks)
        places = torch.searchsorted(self.marks, sought).clamp_max(len(self.marks) - 1)
        return self.eras[places].float().where(self.marks[places] == sought, NEW)

    def eras_of(self, counts: Tensor) -> Tensor:
        """The same from dense counts. Only an extended model needs to know."""
        if not self.era:
            return torch.full([len(counts)], NEW)
        return self.look_up(marks_of(sparse.csr_array(counts.cpu().numpy())))


def marks_of(counts: sparse.csr_array) -> np.ndarray:
    """From the counts of the model's genes, so neither the data's units nor other genes matter."""
    # This generator's stream is the same in every release of NumPy.
    weights = np.random.RandomState(0).randint(LARGEST_WEIGHT, size=counts.shape[1], dtype=np.int64)
    return counts.rint().astype(np.int64) @ weights
