"""Tells which part of the data is which modality of the model."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from scvi_cplmix._data.genes import MIN_SHARED, Genes, describe
from scvi_cplmix._data.kinds import kind_called
from scvi_cplmix._data.matrix import Location
from scvi_cplmix._data.modalities import feature_columns, is_unnamed
from scvi_cplmix._data.mudata import MuSource, has_values
from scvi_cplmix._data.source import Source
from scvi_cplmix._messages import InputError, examples, logger, warn

RNA_NAMES = r"(sc|sn|m)?rna(.?seq)?|gex|(gene.?)?expression|genes?|transcriptom\w*"


def source_of(data: AnnData | MuData) -> Source:
    """Any data, to read their columns."""
    if not isinstance(data, MuData):
        return Source(data, Location())
    return MuSource(data, Location(), _named_rna(data), data.mod)


def for_training(
    mdata: MuData, rna_key: str | None, given: Mapping[str, str] | None
) -> tuple[str, Mapping[str, str]]:
    """The RNA's key, and the kind of each other modality. By default their names tell."""
    if not isinstance(mdata, MuData):
        raise InputError(f"`mdata` must be a MuData, not {type(mdata).__name__}.")
    rna_key = rna_key or _named_rna(mdata)
    if rna_key is None:
        raise InputError(
            f"None of the modalities {examples(mdata.mod, 8)} is named like RNA. Pass `rna_key`."
        )
    for key in (rna_key, *(given or ())):
        if key not in mdata.mod:
            raise InputError(
                f"The MuData has no modality {key!r}; it has {examples(mdata.mod, 8)}."
            )
        if not has_values(mdata.mod[key]):
            raise InputError(f"Modality {key!r} has no matrix of features. Leave it out.")
    if given is not None and rna_key in given:
        raise InputError(f"{rna_key!r} is the RNA. Leave it out of `modality_keys`.")
    return rna_key, _kinds_by_name(mdata, rna_key) if given is None else given


def _kinds_by_name(mdata: MuData, rna_key: str) -> dict[str, str]:
    others = [key for key in mdata.mod if key != rna_key]
    told = {key: kind_called(key) for key in others if has_values(mdata.mod[key])}
    kinds = {key: kind for key, kind in told.items() if kind in ("protein", "peaks")}
    if unclear := [key for key, kind in told.items() if kind is None]:
        raise InputError(
            f"The name {unclear[0]!r} does not tell what that modality is. List the ones to use: "
            f"`modality_keys={kinds}` goes without it, and "
            f"`modality_keys={kinds | {unclear[0]: 'continuous'}}` reads it as plain numbers."
        )
    if unused := [key for key in others if key not in kinds]:
        logger.info(f"Left out, since they hold no features or only tags: {examples(unused, 8)}.")
    return kinds


def rna_of_query(mdata: MuData, usual_key: str, genes: Genes) -> str | None:
    """The modality that holds the RNA, if any does."""
    key = usual_key if usual_key in mdata.mod else _named_rna(mdata)
    if key is not None:
        return key
    for key, part in mdata.mod.items():
        # It might as well hold gene activities, which are no RNA.
        if (describe(part, use_raw=False)[0].find(genes) >= 0).mean() >= MIN_SHARED:
            raise InputError(
                f"The MuData has no {usual_key!r}, but {key!r} holds the model's genes. If that "
                f"is the RNA, call it {usual_key!r}. If not, leave it out."
            )
    return None


def modalities_of_query(
    source: Source, kinds: Mapping[str, str], features: Mapping[str, list[str]]
) -> dict[str, str]:
    """For each of the model's modalities that the data have, their key for it."""
    offered = source.offered() if kinds else {}
    found = {key: key for key in kinds if key in offered}
    for key in [key for key in kinds if key not in found]:
        free = {name: own for name, own in offered.items() if name not in found.values()}
        likely = _likely(free, kinds[key], features[key])
        name = next((name for name in likely if source.could_be(name, kinds[key])), None)
        if name is None:
            _tell_of_absence(key, free if isinstance(source, MuSource) else likely)
        else:
            found[key] = name
            logger.info(f"Reading {name!r} as the model's {key!r}.")
    return {key: found[key] for key in kinds if key in found}


def _likely(offered: Mapping[str, list[str]], kind: str, wanted: list[str]) -> list[str]:
    """Those that have the features or a name of that kind, the best match first."""
    shared = pd.Series({name: _overlap(own, wanted) for name, own in offered.items()}, dtype=float)
    ranked = shared.sort_values(ascending=False, kind="stable")
    return [
        name for name, share in ranked.items() if share >= MIN_SHARED or kind_called(name) == kind
    ]


def _overlap(own: list[str], wanted: list[str]) -> float:
    return 0 if is_unnamed(own) else float(np.mean(feature_columns(own, wanted) >= 0))


def _tell_of_absence(key: str, unused: Iterable[str]) -> None:
    if unused := list(unused):
        warn(
            f"The data have no {key!r}, and are read without it. {examples(unused)} could not be "
            f"taken for it. If it is that modality, call it {key!r}."
        )
    else:
        logger.info(f"The data have no {key!r}, and are read without it.")


def _named_rna(mdata: MuData) -> str | None:
    return next((key for key in mdata.mod if re.fullmatch(RNA_NAMES, key, re.IGNORECASE)), None)
