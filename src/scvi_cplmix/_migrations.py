"""Brings the content of an older model file up to date, in place, one version at a time."""

import re
from typing import Any

from torch import Tensor


def _from_1(weights: dict[str, Tensor], saved: dict[str, Any]) -> None:
    for old in list(weights):
        new = re.sub(r"^(projection|correction)", r"rna.\1", old)
        weights[new.replace("mixture.graph_prior", "graph_prior")] = weights.pop(old)
    if catalogue := saved["catalogue_"]:
        catalogue["leaf_names"] = catalogue.pop("names")


STEPS = [_from_1]
