"""Plots of a trained model. They share the colours that `annotate` gives to scanpy's UMAP.

As in scanpy, each takes `show`, and returns its axes when it is not shown. Each takes `ax`: one
axes, or one for each panel.
"""

from scvi_cplmix.pl._augmenter import augmenter
from scvi_cplmix.pl._changes import changes
from scvi_cplmix.pl._states import states, traversal
from scvi_cplmix.pl._training import history, merges
from scvi_cplmix.pl._types import compare, consensus, taxonomy

__all__ = [
    "augmenter",
    "changes",
    "compare",
    "consensus",
    "history",
    "merges",
    "states",
    "taxonomy",
    "traversal",
]
