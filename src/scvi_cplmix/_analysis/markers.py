"""The genes that set each type apart."""

import numpy as np
import pandas as pd

from scvi_cplmix._analysis import labels, modalities
from scvi_cplmix._analysis.sums import Sums
from scvi_cplmix._config import whole_number
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError
from scvi_cplmix._taxonomy.levels import Level


def markers(
    fitted: Fitted,
    reader: CellReader,
    level: Level,
    n_genes: int | None,
    against: str,
    as_dict: bool,
    modality: str,
) -> pd.DataFrame | dict[str, list[str]]:
    """Each type's genes, the best first."""
    if against not in ("rest", "nearest"):
        raise InputError(f"`against` is 'rest' or 'nearest', not {against!r}.")
    names = np.array(level.names, object)
    nearest = labels.nearest_types(fitted.types, level)
    if modality == "rna":
        features, sums = (
            reader.dataset.genes,
            Sums.of(reader.dataset, labels.types_of(fitted, reader, level), len(names)),
        )
    else:
        features, sums = modalities.sums(fitted, reader, modality, level)
    genes = features.names.to_numpy()
    default = 3 if as_dict else len(genes)
    n_genes = whole_number("n_genes", default if n_genes is None else n_genes, 1)
    columns = {"detected": sums.mean(sums.detected)}
    for side, other in (("rest", sums.rest()), ("nearest", sums.take(nearest))):
        columns[f"effect_size_{side}"] = sums.effect_size(other)
        columns[f"specificity_{side}"] = sums.specificity(other)
        columns[f"log2_fold_change_{side}"] = sums.log2_fold_change(other)
        columns[f"detected_{side}"] = other.mean(other.detected)
    present = np.flatnonzero(sums.n_cells[:, 0])
    ranking = (
        columns[f"effect_size_{against}"] * columns[f"specificity_{against}"]
        if len(present) > 1
        else columns["detected"]
    )
    best = np.argsort(-ranking[present], 1, kind="stable")[:, :n_genes]
    if as_dict:
        return dict(zip(names[present], genes[best].tolist(), strict=True))
    group, gene = present.repeat(best.shape[1]), best.ravel()
    keys = {
        "type": names[group],
        "gene": genes[gene],
        "symbol": features.symbols[gene],
        "nearest_type": names[nearest[group]],
    }
    return pd.DataFrame(keys | {name: table[group, gene] for name, table in columns.items()})
