"""Dense counts, on the device that will read them.

Work on counts runs wherever they are. Its small results, weights and features, return to the CPU.
"""

import torch
from scipy import sparse
from torch import Tensor

from scvi_cplmix._seeding import CPU


def dense(counts: sparse.csr_array, device: torch.device = CPU) -> Tensor:
    """Only the stored values travel to a GPU."""
    if device == CPU:
        return torch.from_numpy(counts.toarray())
    starts, genes, values = (
        torch.tensor(part, device=device) for part in (counts.indptr, counts.indices, counts.data)
    )
    cells = torch.repeat_interleave(starts.diff(), output_size=len(values))
    return values.new_zeros(counts.shape).index_put_((cells, genes), values)
