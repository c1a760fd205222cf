"""The neighbour graph that teaches the augmenter and proposes the first types."""

import igraph
import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import normalize, pad

from scvi_cplmix._config import TypeRule

MIN_NEIGHBOURS = 6
N_WALK_NEIGHBOURS = 10
N_WALK_STEPS = 3
SIMILARITIES_PER_CHUNK = 2**22
MIN_CHUNK = 256
BLOCK = 32


def n_neighbours_for(n_cells: int, usual: int = TypeRule.n_neighbours) -> int:
    """The usual number, or fewer in tiny data."""
    return min(usual, max(n_cells // 8, MIN_NEIGHBOURS), n_cells - 1)


def nearest_neighbours(features: Tensor, n_neighbours: int | None = None) -> Tensor:
    """Each cell's most similar other cells by cosine, nearest first."""
    n_cells = len(features)
    n_neighbours = min(n_neighbours or n_neighbours_for(n_cells), n_cells - 1)
    directions = pad(normalize(features, dim=1), (0, 0, 0, -n_cells % BLOCK))
    found = features.new_empty(n_cells, n_neighbours, dtype=torch.long)
    chunks = torch.arange(n_cells, device=found.device).split(
        max(SIMILARITIES_PER_CHUNK // n_cells, MIN_CHUNK)
    )
    workspace = features.new_empty(len(chunks[0]), len(directions))
    for rows in chunks:
        similarity = torch.mm(directions[rows], directions.T, out=workspace[: len(rows)])
        similarity[chunks[0][: len(rows)], rows] = similarity[:, n_cells:] = -torch.inf
        found[rows] = _largest(similarity, n_neighbours)
    return found


def _largest(values: Tensor, k: int) -> Tensor:
    """`topk`, several times as fast: the k largest lie in the k blocks with the largest maxima."""
    blocks = values.view(len(values), BLOCK, -1)
    n_blocks = blocks.shape[2]
    best = blocks.amax(1).topk(min(k, n_blocks), sorted=False).indices
    candidates = (best[:, :, None] + n_blocks * torch.arange(BLOCK, device=best.device)).flatten(1)
    return candidates.gather(1, values.gather(1, candidates).topk(k).indices)


def random_walk(neighbours: Tensor, start: Tensor) -> Tensor:
    """Where each walker stands after a few steps to near neighbours."""
    n_choices = min(N_WALK_NEIGHBOURS, neighbours.shape[1])
    for choice in torch.randint(n_choices, (N_WALK_STEPS, len(start)), device=start.device):
        start = neighbours[start, choice]
    return start


def shared_neighbour_graph(neighbours: Tensor) -> sparse.csr_array:
    """Links between neighbours, weighted by the Jaccard overlap of their neighbourhoods."""
    others = neighbours.cpu().numpy().astype(np.int32)
    n_cells, size = len(others), others.shape[1] + 1
    members = np.vstack([np.arange(n_cells, dtype=np.int32), others.T])
    shared = np.zeros(others.T.shape, np.uint8)
    for member in members:
        theirs = member[members[1:]]
        for own in members:
            shared += theirs == own
    overlap = shared.T.clip(max=size).ravel().astype(np.float32)
    near = sparse.csr_array(
        (overlap / (2 * size - overlap), others.ravel(), np.arange(n_cells + 1) * (size - 1)),
        shape=(n_cells, n_cells),
    )
    return sparse.csr_array(near.T.tocsr().maximum(near.sorted_indices()))


def leiden(graph: sparse.csr_array, resolution: float) -> np.ndarray:
    """Communities of a symmetric graph."""
    edges = sparse.triu(graph, 1, format="coo")
    network = igraph.Graph(graph.shape[0], zip(edges.row.tolist(), edges.col.tolist(), strict=True))
    communities = network.community_leiden(
        "modularity", weights=edges.data.tolist(), resolution=resolution, n_iterations=2
    )
    return np.array(communities.membership)
