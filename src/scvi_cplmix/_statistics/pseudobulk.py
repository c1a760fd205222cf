"""Differential expression on the summed counts of each sample, by PyDESeq2."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from scvi_cplmix._analysis import labels
from scvi_cplmix._analysis.sums import TARGET_DEPTH, Sums
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError, examples, warn
from scvi_cplmix._statistics import samples
from scvi_cplmix._statistics.samples import Samples
from scvi_cplmix._taxonomy.levels import Level

MIN_COUNTS = 10


def differential_expression(
    fitted: Fitted,
    reader: CellReader,
    level: Level,
    groupby: str | None,
    group1: object,
    group2: object,
    cell_type: object,
    paired_by: str | None,
    fdr_target: float,
) -> pd.DataFrame:
    """Each of `group1` against `group2` or the rest. Without `groupby`, groups are types."""
    dataset, types = (
        reader.dataset,
        pd.Categorical.from_codes(labels.types_of(fitted, reader, level), level.names),
    )
    groups = types if groupby is None else samples.groups_of(dataset, groupby, None)
    inside = np.asarray(
        types.notna() if cell_type is None else types == _known(cell_type, level.names)
    )
    if groupby is not None:
        samples.warn_if_batch_is_group(dataset, fitted.schema, groups, groupby)
    second = None if group2 is None else _known(group2, groups.categories)
    is_many = isinstance(group1, Iterable) and not isinstance(group1, str)
    firsts = (
        groups.categories.drop([second], errors="ignore")
        if group1 is None
        else group1
        if is_many
        else [group1]
    )
    tables = []
    for first in (_known(name, groups.categories) for name in firsts):  # type: ignore[union-attr]
        side = np.select(
            [groups == first, groups.notna() if second is None else groups == second], [1, 0], -1
        )
        side[~inside] = -1
        if not {0, 1} <= set(np.unique(side)):
            raise InputError(
                f"{first!r} cannot be compared with {second or 'the rest'!r}: one side has no "
                "cells."
            )
        units = Samples.of(
            dataset,
            fitted.schema.sample_key,
            pd.Categorical.from_codes(side, ["0", "1"]),
            paired_by,
        )
        table = _compared(
            Sums.of(dataset, units.of_cell, len(units.table)), units.table, fitted.schema.are_counts
        )
        table[f"is_de_fdr_{fdr_target}"] = table["pvalue_adj"] < fdr_target
        table = table.set_axis(dataset.genes.names).assign(
            symbol=dataset.genes.symbols.to_numpy(),
            comparison=f"{first} vs {second or 'Rest'}",
            group1=first,
            group2=second or "Rest",
        )
        tables.append(table.sort_values(["pvalue", "lfc_mean"], ascending=[True, False]))
    result = pd.concat(tables)
    if not fitted.schema.are_counts:
        warn("The test needs counts, and these are values such as TPM. There are no p-values.")
    elif result["pvalue"].isna().all():
        samples.warn_of_no_replicates(fitted.schema.sample_key)
    return result


def _known(name: object, names: Iterable[str]) -> str:
    if str(name) not in list(names):
        raise InputError(f"There is no group or type {name!r}. There are {examples(names, 12)}.")
    return str(name)


def _compared(sums: Sums, units: pd.DataFrame, are_counts: bool) -> pd.DataFrame:
    columns, is_first = {}, units["group"].cat.codes.to_numpy() == 1
    for number, rows in ((1, is_first), (2, ~is_first)):
        n_cells, counts = sums.n_cells[rows].sum(), sums.counts[rows].sum(0)
        columns[f"raw_mean{number}"] = counts / n_cells
        columns[f"non_zeros_proportion{number}"] = sums.detected[rows].sum(0) / n_cells
        columns[f"raw_normalized_mean{number}"] = TARGET_DEPTH * counts / counts.sum()
    floor = 0.5 * TARGET_DEPTH / min(sums.counts[is_first].sum(), sums.counts[~is_first].sum())
    pooled = np.log2(
        (columns["raw_normalized_mean1"] + floor) / (columns["raw_normalized_mean2"] + floor)
    )
    table = pd.DataFrame(
        {"lfc_mean": pooled, "lfc_std": np.nan, "pvalue": np.nan, "pvalue_adj": np.nan} | columns
    )
    usable = sums.n_cells[:, 0] >= samples.MIN_CELLS_IN_SAMPLE
    design = samples.design_matrix(units[usable])
    if are_counts and "group_1" in design and len(design) > design.shape[1]:
        genes = np.flatnonzero(sums.counts[usable].sum(0) >= MIN_COUNTS)
        table.iloc[genes, :3] = _deseq2(sums.counts[usable][:, genes], design)
        table["pvalue_adj"] = samples.adjusted(table["pvalue"].to_numpy())
    return table


def _deseq2(counts: np.ndarray, design: pd.DataFrame) -> np.ndarray:
    """The log2 fold change of the design's last column, its standard error and its p-value."""
    from pydeseq2.dds import DeseqDataSet  # slow to import, and seldom needed
    from pydeseq2.ds import DeseqStats

    design = design.set_axis(design.index.astype(str))
    frame = pd.DataFrame(counts.round().astype(np.int64), design.index).rename(columns=str)
    data = DeseqDataSet(
        counts=frame,
        metadata=design,
        design=design,
        size_factors_fit_type="poscounts",
        refit_cooks=False,
        n_cpus=1,
        quiet=True,
    )
    data.deseq2()
    test = DeseqStats(
        data,
        np.eye(design.shape[1])[-1],
        cooks_filter=False,
        independent_filter=False,
        n_cpus=1,
        quiet=True,
    )
    test.summary()
    return test.results_df[["log2FoldChange", "lfcSE", "pvalue"]].to_numpy()
