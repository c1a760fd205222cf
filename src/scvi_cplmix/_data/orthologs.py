"""Pairs the genes of another species with those of a reference, through the user's table."""

from collections.abc import Mapping
from itertools import permutations
from typing import TypeAlias

import numpy as np
import pandas as pd

from scvi_cplmix._config import MIN_GENES
from scvi_cplmix._data.genes import Genes
from scvi_cplmix._data.survey import Survey
from scvi_cplmix._messages import InputError, examples

Orthologs: TypeAlias = pd.DataFrame | pd.Series | Mapping[str, str] | None


def columns_of(reference: Genes, data: Survey, orthologs: Orthologs) -> np.ndarray:
    """The column of each of the reference's genes in the data, or -1.

    Of several orthologs of one gene, that which is detected in most cells stands for them.
    """
    table = _as_table(orthologs)
    in_data = [_places(data.genes, column) for _, column in table.items()]
    in_reference = [_places(reference, column) for _, column in table.items()]
    readings = [
        pd.DataFrame({"own": in_data[own], "known": in_reference[known]})
        for own, known in permutations(range(table.shape[1]), 2)
    ]
    pairs = max((x[(x >= 0).all(axis=1)] for x in readings), key=len)
    if len(pairs) < MIN_GENES:
        raise InputError(
            f"`orthologs` pairs only {len(pairs)} genes of the data with the reference's. It needs "
            f"one column with names such as {examples(data.genes.names[:2])}, and one with names "
            f"such as {examples(reference.names[:2])}."
        )
    pairs = pairs.assign(cells=data.n_detected[pairs["own"]])
    pairs = pairs.sort_values(["cells", "own", "known"], ascending=[False, True, True])
    pairs = pairs.drop_duplicates("known").drop_duplicates("own")
    columns = np.full(len(reference.names), -1)
    columns[pairs["known"]] = pairs["own"]
    return columns


def _places(genes: Genes, names: pd.Series) -> np.ndarray:
    codes, distinct = pd.factorize(names)
    return np.append(genes.look_up(distinct), -1)[codes]


def _as_table(orthologs: Orthologs) -> pd.DataFrame:
    """With any index as one more column."""
    if not isinstance(orthologs, pd.DataFrame | pd.Series | Mapping):
        raise InputError(
            f"`orthologs` is a DataFrame, a Series or a dict, not {type(orthologs).__name__}."
        )
    table = pd.DataFrame(pd.Series(orthologs) if isinstance(orthologs, Mapping) else orthologs)
    if not isinstance(table.index, pd.RangeIndex):
        table = table.reset_index(allow_duplicates=True)
    if table.shape[1] < 2:
        raise InputError("`orthologs` needs two columns: the genes of the data and the reference.")
    return table
