"""The biological replicates and their groups. A sample, and never a cell, is the unit of a test."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from scvi_cplmix._data.covariates import Covariates, categories
from scvi_cplmix._data.dataset import Dataset
from scvi_cplmix._data.schema import Schema
from scvi_cplmix._messages import InputError, examples, warn

CONFIDENCE = 0.95
MIN_CELLS_IN_SAMPLE = 3


class Samples(NamedTuple):
    """The units of a comparison. A sample that has cells in several groups gives a unit to each."""

    of_cell: np.ndarray
    table: pd.DataFrame
    """The ``group`` of each unit, with the reference as first category, and its ``pair``."""

    @classmethod
    def of(
        cls, dataset: Dataset, sample_key: str | None, groups: pd.Categorical, paired_by: str | None
    ) -> "Samples":
        """From each cell's group. Cells without one get the unit -1."""
        source = dataset.source
        samples = (
            np.zeros(len(groups), int)
            if sample_key is None
            else categories(source, sample_key).codes
        )
        pairs = samples if paired_by is None else categories(source, paired_by).codes
        cells = pd.DataFrame({"sample": samples, "group": groups, "pair": pairs})
        units = cells.groupby(["sample", "group"], observed=True)
        table = (
            units["pair"].agg(["first", "nunique"]).reset_index().rename(columns={"first": "pair"})
        )
        if (table["nunique"] > 1).any():
            raise InputError(
                f"Each sample must have one value of {paired_by!r}. Is the model's `sample_key` "
                f"({sample_key!r}) the finest?"
            )
        is_paired = paired_by is not None or (
            sample_key is not None and table["sample"].duplicated().any()
        )
        table["pair"] = pd.Categorical((table["pair"] * is_paired).astype(str))
        return cls(units.ngroup().fillna(-1).to_numpy(int), table[["group", "pair"]])


def groups_of(dataset: Dataset, groupby: str, reference: object) -> pd.Categorical:
    """A column of `obs`, with the reference first: by default its first category."""
    stored, groups = (
        pd.Categorical(dataset.source.column(groupby)),
        categories(dataset.source, groupby),
    )
    order = [str(level) for level in stored.remove_unused_categories().categories]
    first = order[0] if reference is None else str(reference)
    if len(order) < 2 or first not in order:
        raise InputError(
            f"adata.obs[{groupby!r}] needs two or more groups, with {first!r} among them; it has "
            f"{examples(order, 8)}."
        )
    return groups.reorder_categories([first, *(name for name in order if name != first)])


def telling_covariates(
    dataset: Dataset, covariates: Covariates, groups: pd.Categorical
) -> list[str]:
    """The model's categorical covariates from which a cell's group can be told."""
    known = pd.Series(groups.codes).where(groups.codes >= 0)
    present = [key for key in covariates.levels if key in dataset.source.column_names]
    return [
        key
        for key in present
        if (known.groupby(categories(dataset.source, key).codes).nunique() <= 1).all()
    ]


def warn_if_batch_is_group(
    dataset: Dataset, schema: Schema, groups: pd.Categorical, groupby: str
) -> None:
    """Say so if each group is a batch of its own. Batches that are replicates are no such case."""
    key = schema.covariates.batch_key
    if key in telling_covariates(dataset, schema.covariates, groups) and len(
        categories(dataset.source, key).categories
    ) <= len(groups.categories):
        warn(
            f"Each group of {groupby!r} is one batch of {key!r}, so a difference between the "
            "groups cannot be told from a batch effect."
        )


def design_matrix(table: pd.DataFrame) -> pd.DataFrame:
    """A column for each pair, and then for each group that can be told from the reference."""
    design = pd.get_dummies(
        table["pair"].cat.remove_unused_categories(), prefix="pair", dtype=float
    )
    groups = pd.get_dummies(table["group"], dtype=float).iloc[:, 1:]
    groups.columns = [f"group_{k}" for k in range(1, groups.shape[1] + 1)]
    # The pairs' own levels stand in for an intercept.
    within = groups - groups.groupby(table["pair"], observed=True).transform("mean")
    has_reference = (table["group"].cat.codes == 0).any()
    kept = groups.loc[:, within.abs().max() > 0] if has_reference else groups.iloc[:, :0]
    return pd.concat([design, kept], axis=1)


def compare(values: np.ndarray, table: pd.DataFrame) -> pd.DataFrame:
    """Each group against the reference, by least squares on the units that have a value."""
    from statsmodels.regression.linear_model import OLS  # slow to import, and seldom needed

    names, is_known = table["group"].cat.categories, np.isfinite(values)
    result = pd.DataFrame(
        {
            "group": names[1:],
            "reference": names[0],
            "effect": np.nan,
            "error": np.nan,
            "dof": np.nan,
        }
    )
    design = design_matrix(table[is_known]) if is_known.any() else pd.DataFrame()
    if len(estimable := [name for name in design if name.startswith("group_")]):
        fit, rows = OLS(values[is_known], design).fit(), [int(name[6:]) - 1 for name in estimable]
        result.loc[rows, "effect"] = fit.params[estimable].to_numpy()
        if fit.df_resid > 0:
            result.loc[rows, "error"], result.loc[rows, "dof"] = (
                fit.bse[estimable].to_numpy(),
                fit.df_resid,
            )
    return result


def tested(comparisons: pd.DataFrame, sample_key: str | None) -> pd.DataFrame:
    """With intervals and p-values in place of the standard errors."""
    effect, error, dof = comparisons["effect"], comparisons.pop("error"), comparisons.pop("dof")
    margin = stats.t.ppf((1 + CONFIDENCE) / 2, dof) * error
    result = comparisons.assign(
        lower=effect - margin,
        upper=effect + margin,
        pvalue=2 * stats.t.sf((effect / error).abs(), dof),
    )
    result["pvalue_adj"] = adjusted(result["pvalue"].to_numpy())
    if len(result) and result["pvalue"].isna().all():
        warn_of_no_replicates(sample_key)
    return result


def adjusted(pvalues: np.ndarray) -> np.ndarray:
    """By Benjamini and Hochberg, over the tests that could be made."""
    result, known = np.full(len(pvalues), np.nan), np.isfinite(pvalues)
    result[known] = stats.false_discovery_control(pvalues[known])
    return result


def warn_of_no_replicates(sample_key: str | None) -> None:
    """Say why there are no p-values."""
    cause = (
        "The model was set up without a `sample_key`"
        if sample_key is None
        else f"The groups have no replicates in {sample_key!r}, or none within a pair"
    )
    warn(
        f"{cause}, so a difference between groups cannot be told from one between samples. There "
        "are no p-values: cells are not replicates."
    )
