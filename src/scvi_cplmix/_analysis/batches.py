"""How far the correction moves each batch."""

import numpy as np
import pandas as pd

from scvi_cplmix._data.covariates import categories
from scvi_cplmix._features.reader import CellReader
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._messages import InputError


def shifts(fitted: Fitted, reader: CellReader) -> pd.DataFrame:
    """For each level of each covariate, how far its cells are moved, over a type's spread."""
    covariates, rna, source = fitted.schema.covariates, fitted.network.rna, reader.dataset.source
    if not covariates.levels:
        raise InputError("The model was set up with no `batch_key` or categorical covariate.")
    rows, cells = reader.collect(reader.training_rows())
    codes, design = rna.projected(cells.type_features), reader.layout.design.take(rows)
    centres = rna.projected(fitted.types.summaries.centres)[fitted.leaves(cells)]
    spread = float((codes - centres).square().sum(1).mean().sqrt())
    corrected, tables = cells.type_features / rna.scale, {}
    for key, block in zip(covariates.levels, covariates.blocks, strict=True):
        moves = rna.correction.effects_of_block(corrected, design.known, block)
        if key == covariates.batch_key:
            moves += reader.unseen_shifts[design.unseen]
        squares = pd.Series(moves[:, : codes.shape[1]].square().sum(1).numpy())
        names = np.full(len(rows), "new", object)
        if key in source.column_names:
            names = np.asarray(categories(source, key))[rows]
        levels = squares.groupby(names)
        tables[key] = pd.DataFrame(
            {"n_cells": levels.size(), "shift": levels.mean() ** 0.5 / spread}
        )
    return pd.concat(tables, names=["covariate", "level"])
