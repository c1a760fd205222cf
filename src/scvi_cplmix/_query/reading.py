"""Reads a query through the arms' encoders if it has enough of their genes, and else as a panel."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.distributions import Categorical
from torch.nn.functional import normalize

from scvi_cplmix._config import MIN_GENES
from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._data.genes import MIN_SHARED
from scvi_cplmix._data.orthologs import Orthologs, columns_of
from scvi_cplmix._data.padding import padded_cells
from scvi_cplmix._features.cells import Cells, group_sums
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError, examples, warn
from scvi_cplmix._query.panel import Panel
from scvi_cplmix._query.shared_genes import SharedGenes

N_FITTED_CELLS, N_CHECKED_CELLS = 3000, 1000
LEAST_INFORMATION = 0.05
"""The share of the doubt about a cell's type that a panel must remove."""


def reader(
    fitted: Fitted, dataset: Dataset, batch_size: int | None = None, orthologs: Orthologs = None
) -> CellReader:
    """The cells of any dataset, as the model sees them."""
    columns = None
    if orthologs is not None:
        columns = columns_of(fitted.types.profiles.genes, dataset.layout.survey, orthologs)
        layout = replace(dataset.layout, columns=columns[fitted.profile_columns])
        dataset = Dataset(dataset.source, layout)
    plain = fitted.reader(dataset, batch_size)
    n_missing = 0 if plain.missing is None else int(plain.missing.sum())
    is_panel = orthologs is not None or n_missing > (1 - MIN_SHARED) * len(fitted.schema.genes)
    if not is_panel and (fitted.catalogue is None or fitted.started_on(dataset)):
        return plain
    shared = SharedGenes.of(fitted.types.profiles, dataset, columns)
    _require_one_assay(fitted, shared)
    if not is_panel:
        return plain
    panel = PanelReader(fitted, plain, shared)
    warn(f"{shared}, and are read as a panel. Check the probabilities of their labels.")
    return panel


def _require_one_assay(fitted: Fitted, shared: SharedGenes) -> None:
    """Zeros that only some cells were filled with would be read as genes that are off."""
    rows = shared.dataset.shuffled_rows(N_CHECKED_CELLS)
    shares = fitted.types.profiles.shares(shared.known).numpy()
    is_padded = padded_cells(shared.counts(rows), shares)
    if is_padded.any():
        names = shared.dataset.names[np.sort(rows[is_padded])]
        raise InputError(
            f"About {is_padded.mean():.0%} of the cells, such as {examples(names)}, have zeros in "
            "many genes that every type expresses. They were probably joined from an assay with "
            "other genes. Pass the cells of each assay by themselves."
        )


def shared_genes(fitted: Fitted, reader: CellReader) -> SharedGenes:
    """Those of a reader's data."""
    if isinstance(reader, PanelReader):
        return reader.shared
    return SharedGenes.of(fitted.types.profiles, reader.dataset)


class PanelReader(CellReader):
    """Its cells carry their probabilities of the leaves, and the mean features of their profiles.

    Counts are still those of the model's genes, of which a cell may have none.
    """

    def __init__(self, fitted: Fitted, plain: CellReader, shared: SharedGenes):
        vars(self).update(vars(plain), is_smoothed=False)
        self.types = fitted.types
        self.shared = shared
        counts = shared.counts(self.dataset.shuffled_rows(N_FITTED_CELLS))
        counts = counts[np.diff(counts.indptr) > 0]
        if len(shared.known) < MIN_GENES or not counts.shape[0]:
            raise InputError(
                f"{shared}, or have no counts in them. At least {MIN_GENES} are needed."
            )
        self.panel = Panel.fit(self.types, shared.known, counts)
        if self._information(counts) < LEAST_INFORMATION:
            raise InputError(
                f"{shared}, and at {self.panel.usual_depth:.0f} counts a cell these cannot tell "
                "its types apart. Add some of the genes that `get_markers` lists."
            )

    def require_model_genes(self, purpose: str) -> None:
        """Refuse what only the arms' encoders can do."""
        raise InputError(
            f"{purpose} needs at least half of the model's genes, and of its own species. These "
            "data are read as a panel, which gives labels, an embedding and predicted expression."
        )

    def posterior(self, rows: np.ndarray) -> Tensor:
        """Cells by the reference's profiles."""
        return self.panel.posterior(self.shared.counts(rows))

    def blank(self, n_cells: int) -> tuple[Cells, Tensor]:
        """Made-up cells and their counts, which show the shapes of results."""
        return self._features(np.zeros(n_cells, int)), torch.ones(n_cells, len(self.layout.columns))

    def _has_counts(self, rows: np.ndarray, counts: sparse.csr_array) -> np.ndarray:
        return self._depth[rows] > 0

    @cached_property
    def _depth(self) -> np.ndarray:
        own = self.shared.columns[self.shared.known]
        chunks = self.dataset.all_genes(np.arange(self.dataset.n_cells))
        return np.concatenate([counts[:, own].sum(1) for _, counts in chunks])

    def _features(self, rows: np.ndarray, counts: Tensor | None = None) -> Cells:
        profiles, posterior = self.types.profiles, self.posterior(rows)
        categories = self.types.categories[profiles.leaves]
        if self.evidence is not None:
            posterior = (posterior.log() + self.evidence[rows][:, categories]).softmax(1)
        of_leaves = group_sums(posterior.T, profiles.leaves, self.types.n_leaves).T
        # A state has a meaning only within one type.
        is_own = categories == self.types.categories[self.types.likeliest(of_leaves), None]
        cells = Cells.plain(
            posterior @ profiles.type_features,
            normalize(posterior * is_own, 1) @ profiles.state_features,
        )
        return cells._replace(
            log_depth=torch.from_numpy(self._depth[rows]).log(),
            effects=torch.zeros_like(cells.state_features),
            local=torch.zeros(len(rows), self.rna.local_axes.shape[1]),
            of_leaves=of_leaves,
        )

    def _information(self, counts: sparse.csr_array) -> float:
        """From 0, if the cells' probabilities of the types are those before any count."""
        groups = self.types.type_of_leaves()[self.types.profiles.leaves]
        before, after = (
            Categorical(group_sums(x.T, groups, int(groups.max()) + 1).T)
            for x in (self.panel.log_prior.exp()[None], self.panel.posterior(counts))
        )
        if len(groups.unique()) == 1:
            return 1.0
        return float(torch.distributions.kl_divergence(after, before).mean() / before.entropy())
