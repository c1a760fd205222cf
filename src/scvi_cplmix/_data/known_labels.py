"""Reads the labels that the user already has for some cells."""

import re

import numpy as np
import pandas as pd

from scvi_cplmix._config import MAX_TYPES
from scvi_cplmix._data.source import Source
from scvi_cplmix._messages import InputError, examples, logger, warn

# Negative numbers, such as R's missing integer, and a spreadsheet's errors in any language.
NO_LABEL_CODES = r"-\d+(\.0)?|#[A-Z][A-Z/0]+[!?]?"
NO_LABEL_WORDS = (
    r"|na|nan|nat|nacharacter|none|null|nil|missing|empty|blank|nd|tbd|unk|unkown|unsure|uncertain"
    r"|(un|not|non)(known|labell?ed|assigned|annotated|classified|defined|determined|identified"
    r"|specified|available|applicable)(cells?|celltype|type)?|no(label|annotation|data|value|call)"
)
# Not "+", so that "Na+" stays a name.
PUNCTUATION = r"[\s_.,:/\\#?*<>()\[\]'\"\-–—]"


def read_labels(source: Source, key: str, unlabeled: str | None) -> pd.Categorical:
    """The column as text, with a missing value for each unlabelled cell."""
    stored = pd.Categorical(source.column(key))
    names = [as_text(level) for level in stored.categories]
    kept = [None if _means_none(name) or _is_like(name, unlabeled) else name for name in names]
    labels = pd.Categorical(np.array([*kept, None], object)[stored.codes])
    if len(labels.categories) > MAX_TYPES:
        raise InputError(
            f"adata.obs[{key!r}] has {len(labels.categories):,} labels, and the limit is "
            f"{MAX_TYPES:,}."
        )
    return labels


def check_labels(source: Source, key: str, unlabeled: str | None) -> None:
    """Say which values were taken for no label, and whether `unlabeled` is among them."""
    labels = read_labels(source, key, unlabeled)
    values = [
        as_text(value) for value in source.column(key).value_counts().loc[lambda n: n > 0].index
    ]
    if unlabeled is not None and not any(_is_like(value, unlabeled) for value in values):
        unmatched = (
            f"`unlabeled_category` is {unlabeled!r}, which no cell has in adata.obs[{key!r}]. Its "
            f"commonest values are {examples(values, 8)}."
        )
        # scANVI's users pass "Unknown" even where every cell has a label.
        if not _means_none(unlabeled):
            raise InputError(f"{unmatched} Correct it, or leave it out.")
        warn(f"{unmatched} If one of them means no label, pass that.")
    if labels.isna().all():
        warn(f"No cell has a label in adata.obs[{key!r}], so the types are found without any.")
    message = f"{labels.notna().sum():,} cells have a label."
    if blanks := [value for value in values if value not in labels.categories]:
        message += f" Taken for no label: {examples(blanks, 30)}."
    logger.info(message)


def as_text(label: object) -> str:
    """A missing value turns a column of whole numbers into floats, so 3.0 is "3"."""
    if isinstance(label, bytes):
        label = label.decode()
    return str(int(label) if isinstance(label, float) and label.is_integer() else label).strip()


def _means_none(name: str) -> bool:
    letters = re.sub(PUNCTUATION, "", name.casefold())
    return bool(re.fullmatch(NO_LABEL_CODES, name) or re.fullmatch(NO_LABEL_WORDS, letters))


def _is_like(name: str, unlabeled: str | None) -> bool:
    return unlabeled is not None and name.casefold() == unlabeled.strip().casefold()
