"""What differs between groups of samples: how many cells a type has, or what they do."""

from dataclasses import replace

import numpy as np
import pandas as pd

from scvi_cplmix._analysis import axes, labels, states
from scvi_cplmix._discovery.labels import cross_table
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError, warn
from scvi_cplmix._statistics import samples
from scvi_cplmix._statistics.samples import Samples
from scvi_cplmix._taxonomy.levels import NO_TYPE, LevelKey

N_LEADING_GENES = 5


def abundance(
    fitted: Fitted,
    reader: CellReader,
    groupby: str,
    level: LevelKey,
    paired_by: str | None,
    reference: object,
) -> pd.DataFrame:
    """The log2 change in each type's cells, relative to that of the median type.

    Shares add up to 1, so if one type grows, the share of every other falls. The median takes that
    out.
    """
    cut, units = fitted.types.level(level), _units(fitted, reader, groupby, paired_by, reference)
    types = cut.of_cells(labels.leaves_of(fitted, reader))
    counts = cross_table(
        units.of_cell[types != NO_TYPE], types[types != NO_TYPE], (len(units.table), len(cut.names))
    )
    totals = counts.sum(1, keepdims=True)
    # A fixed pseudocount would favour a rare type in small samples.
    log_shares = np.log2(
        counts / np.where(totals > 0, totals, np.nan) + 0.5 / np.median(totals[totals > 0])
    )
    tables = {
        name: samples.compare(column, units.table)
        for name, column in zip(cut.names, log_shares.T, strict=True)
    }
    result = pd.concat(tables, names=["type", None]).droplevel(1)
    if len(cut.names) > 2:
        result["effect"] -= result.groupby("group")["effect"].transform("median")
    return samples.tested(result, fitted.schema.sample_key)


def state(
    fitted: Fitted,
    reader: CellReader,
    groupby: str,
    level: LevelKey,
    paired_by: str | None,
    reference: object,
) -> pd.DataFrame:
    """The change in the samples' mean position on each used axis of each type."""
    groups, covariates = (
        samples.groups_of(reader.dataset, groupby, reference),
        fitted.schema.covariates,
    )
    telling = samples.telling_covariates(reader.dataset, covariates, groups)
    if telling and not set(telling) & set(covariates.state_keys):
        key = telling[0]
        raise InputError(
            f"The model has removed the effect of {key!r}, and with it that of {groupby!r}, from "
            "the states. They would show no change, whatever happened. Set up a model with "
            f"`state_covariate_keys={groupby!r}`, which keeps the types whole and the response "
            "in the state."
        )
    units = _units(fitted, reader, groupby, paired_by, reference)
    fitted = replace(fitted, catalogue=fitted.types.at(level))
    leaves, posterior = states.posterior(fitted, reader, None)
    types, positions = (
        fitted.types.default.of_cells(leaves),
        states.positions(fitted, leaves, posterior),
    )
    used, tables = axes.judged(fitted, reader, types, positions)["used"], {}
    for name, axis in used.index[used]:
        inside = types == (k := fitted.types.position(name))
        sizes, sums = (
            np.bincount(units.of_cell[inside], x, len(units.table))
            for x in (None, positions[inside, axis])
        )
        table = samples.compare(
            sums / np.where(sizes >= samples.MIN_CELLS_IN_SAMPLE, sizes, np.nan), units.table
        )
        tables[name, axis] = table.assign(
            **_leading_genes(fitted, k, axis, np.sign(table["effect"].fillna(1)))
        )
    if not tables:
        warn("No type has a state axis that stands out from noise, so there is nothing to test.")
        tables["", 0] = samples.compare(np.full(len(units.table), np.nan), units.table).assign(
            genes_up="", genes_down=""
        )[:0]
    result = samples.tested(
        pd.concat(tables, names=["type", "axis", None]).droplevel(2), fitted.schema.sample_key
    )
    return result.assign(genes_up=result.pop("genes_up"), genes_down=result.pop("genes_down"))


def _units(
    fitted: Fitted, reader: CellReader, groupby: str, paired_by: str | None, reference: object
) -> Samples:
    groups = samples.groups_of(reader.dataset, groupby, reference)
    samples.warn_if_batch_is_group(reader.dataset, fitted.schema, groups, groupby)
    return Samples.of(reader.dataset, fitted.schema.sample_key, groups, paired_by)


def _leading_genes(
    fitted: Fitted, position: int, axis: int, signs: pd.Series
) -> dict[str, list[str]]:
    """For each comparison, the genes that rise and fall most from the reference to the group."""
    own, decode = states.axes_of(fitted, position), fitted.projection.to_expression
    change = (decode(own.centre + own.steps) - decode(own.centre - own.steps))[axis].numpy()
    symbols = fitted.schema.known_genes.symbols
    return {
        name: [
            ", ".join(symbols[np.argsort(-way * sign * change)[:N_LEADING_GENES]]) for sign in signs
        ]
        for name, way in (("genes_up", 1), ("genes_down", -1))
    }
