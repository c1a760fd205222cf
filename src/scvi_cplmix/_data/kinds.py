"""Tells genes from the other things that instruments write into the same matrix."""

import re

import numpy as np
import pandas as pd

# What `var` or a MuData calls each kind. Genes are not listed, since CELLxGENE keeps biotypes such
# as "lncRNA" in the same column.
TITLES = {
    "protein": r"antibod|^adts?$|^ab(?:seq)?$|^prot(?:ein)?s?$|^cite(?:.?seq)?$|surface"
    r"|protein.(?:expression|abundance|counts)",
    "peaks": r"peak|atac|accessib",
    "tags": r"hashtag|^htos?$|^cmo$|multiplex|crispr|^s?g(?:uide|rna)s?$|guide.capture|^gdo$"
    r"|antigen|custom|sample.?tag",
    "controls": r"negative.?(?:control|probe)|codeword|genomic.control|^blank|^negative$"
    r"|^negprb$|false.?code|system.?control|spike.?in",
}

# What the features of each kind are called, once each run of punctuation has become one dot. The
# first match counts. Real genes come close: ERCC1, NEGR1, and the worm's neg-1 and adt-1.
NAMES = {
    "controls": r"neg(?:ative)?\.?(?:prb|probe|control|ctrl)|negative\.?\d|blank(?:\.|\d)"
    r"|(?:system|genomic)\.?control|false\.?code|(?:unassigned|deprecated)\.?codeword"
    r"|intergenic\.region|antisense\.[a-z]|(?:.*\.)?ercc\.?00\d{3}|sirv\d{3}",
    "tags": r"(?:.*\.)?(?:hash\.?tag|sample\.?tag\.?\d|stabo(?:\.\d+)?$)"
    r"|hto(?:\.|\d|[a-z]$)|cmo\.?\d{3}",
    "protein": r".*total\.?seq|.*\.(?:pabo|adt|prot|protein|cite)(?:\.\d+)?$|.*\.ahs\d{4}\."
    r"|(?:adt|prot|cite|ab|anti)\.[a-z]|.*\.ab\.$|cd\d+[a-z]*\.ab$"
    r"|(?:hu|ms|hums|humsrt|msrt)\.[a-z]|.*\.total[abc]$|.*isotype|ig[gm]\w{0,2}\.(?:control|ctrl)",
    "peaks": r"(?:chr[^.]*|(?:gl|ki|jh)\d+\.\d|x?\d\d?|[xy])\.\d{3,}\.\d{4,}$",
}
BY_NAME = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in NAMES.items()))
PUNCTUATION = re.compile(r"[\W_]+")


def kind_called(title: str) -> str | None:
    """The kind that a value of `var` or a modality's name stands for. `None` may be a gene."""
    return next(
        (kind for kind in reversed(TITLES) if re.search(TITLES[kind], title, re.IGNORECASE)), None
    )


def kinds_by_title(titles: pd.Index) -> np.ndarray:
    """The kind of each feature, from a column of `var`."""
    codes, distinct = pd.factorize(titles)
    return np.array([kind_called(title) or "gene" for title in distinct], object)[codes]


def kinds_by_name(names: pd.Index) -> np.ndarray:
    """The kind of each feature, from its name alone."""
    matches = (BY_NAME.match(PUNCTUATION.sub(".", name.lower())) for name in names.tolist())
    return np.array([match.lastgroup if match else "gene" for match in matches], object)
