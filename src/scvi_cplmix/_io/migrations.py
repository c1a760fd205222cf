"""Brings the content of an older model file up to date, in place, one version at a time."""

import re
from dataclasses import asdict
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from scvi_cplmix._data.genes import Genes
from scvi_cplmix._features.gene_classifier import GeneClassifier
from scvi_cplmix._features.roll import Roll
from scvi_cplmix._io import leaf_table
from scvi_cplmix._taxonomy.profiles import Profiles

Weights = dict[str, Tensor]
FORMAT_1_THRESHOLD = 1.35
PER_TYPE = r"mixture\.arms\.(state_weight|state_bias|log_state_scale|centre|loadings|log_noise)"


def _from_1(weights: Weights, saved: dict[str, Any]) -> None:
    _weights_from_1(weights)
    schema, progress = saved["schema_"], saved["progress_"]
    settings = saved["settings_"]
    if schema["has_edges"] and settings["graph_prior"] != "type":
        weights["graph_prior.is_shared"] = torch.ones(
            len(weights["mixture.prior_logits"]), 1, dtype=torch.bool
        )
    # Not recorded, so data that lie beside the model count as its own.
    saved["has_data_"] = True
    unknown = [""] * len(schema["genes"])
    schema |= dict.fromkeys(("units", "sample_key", "labels_key", "unlabeled_category"))
    schema |= {"modalities": {}, "modality_features": {}, "rna_key": "rna"}
    schema |= {"gene_ids": unknown, "gene_symbols": unknown}
    unique = torch.cat([weights["mixture.fixed_noise"].ravel(), weights["rna.projection.mean"]])
    progress["model_id"] = sha256(unique.numpy().tobytes()).hexdigest()
    progress["merge_scores"] = [score - FORMAT_1_THRESHOLD for score in progress["merge_scores"]]
    started, revised = progress.pop("started"), progress.pop("revised")
    # A run that stopped before it had found its types starts again.
    has_types = revised or (started and not settings["recipe"]["guided"])
    progress["data_digest"] = str(schema["n_cells"]) if has_types else ""
    if saved["catalogue_"]:
        saved["catalogue_"] = _catalogue_from_1(saved["catalogue_"], weights)


def _weights_from_1(weights: Weights) -> None:
    """Format 1 kept room for more types than it used, and had no count scores."""
    n_types = int(weights.pop("mixture.arms._extra_state"))
    for old in list(weights):
        weight = weights.pop(old)
        if re.fullmatch(PER_TYPE, old):
            weight = weight[:, :n_types]
        elif "type_encoder.logits" in old or old == "mixture.prior_logits":
            weight = weight[..., :n_types]
        new = re.sub(r"^(projection|correction)", r"rna.\1", old)
        weights[new.replace("mixture.graph_prior", "graph_prior")] = weight
    n_genes, effects = len(weights["rna.projection.mean"]), weights["rna.correction.effects"]
    weights |= {
        "rna.scale": torch.ones(effects.shape[2]),
        "rna.local_axes": torch.zeros(n_genes, 0),
        "rna.scores.weights": torch.zeros(n_genes, 0),
        "rna.scores.usual": torch.zeros(n_genes),
        "rna.correction.baselines": torch.zeros(effects.shape[:2]),
    }


def _catalogue_from_1(old: dict[str, Any], weights: Weights) -> dict[str, Any]:
    """Each type becomes a leaf. Its expression was not kept, so the decoded one stands in."""
    names, slots, boost = old.pop("names"), old.pop("slots"), old.pop("boost")
    ones, decoded = torch.ones_like(weights["mixture.prior_logits"]), old["decoded_centres"]
    if "rna.projection.readout" in weights:
        decoded = weights["rna.projection.mean"] + decoded @ weights["rna.projection.readout"]
    expression, directions = decoded.clamp_min(0), normalize(old["centres"], dim=1)
    entries = torch.full(ones.shape, -1).index_copy(0, slots, torch.arange(len(slots)))
    return {
        "leaf_names": names,
        "ids": list(range(len(names))),
        "dropped": [False] * len(names),
        "categories": slots,
        "stability": torch.full((len(names), 3), torch.nan),
        "distances": (1 - directions @ directions.T).clamp_min(0),
        "coarse_height": 0.7,
        "summaries": old
        | {
            "decoded_rates": normalize(expression.expm1() + 0.25, 1, 1),
            "misfits": torch.full(slots.shape, torch.nan),
            "expression": expression,
            "shares": normalize(expression.expm1(), 1, 1),
        },
        "routing": {
            "entries": entries,
            "boost": ones.index_copy(0, slots, boost),
            "temperatures": ones,
            "divisions": [],
        },
    }


def _from_2(weights: Weights, saved: dict[str, Any]) -> None:
    scores, usual = weights.pop("rna.scores.weights"), weights.pop("rna.scores.usual")
    if "rna.projection.components" in weights:
        weights |= {"rna.projection.score_weights": scores, "rna.projection.usual": usual}
    weights |= GeneClassifier().state_dict(prefix="rna.gene_classifier.")
    weights |= Roll().state_dict(prefix="rna.roll.")
    saved["data_file_"] = "adata.h5ad" if saved.pop("has_data_") else None
    saved["settings_"]["recipe"]["type_rule"] = None
    saved["rows_"] = [None, None]
    saved["schema_"]["names_tell_kinds"] = False
    # Edits were not recorded, so their outcome tells one state of a model from another.
    types, progress = saved["catalogue_"] or {}, saved["progress_"]
    outcome = types.get("leaf_names"), types.get("dropped"), progress["steps_done"]
    progress["revisions"] = [sha256(repr(outcome).encode()).hexdigest()]
    if types:
        leaf_table.to_tree(types)
        types["profiles"] = asdict(_profiles_from_2(types["summaries"], saved["schema_"]))


def _profiles_from_2(summaries: dict[str, Tensor], schema: dict[str, Any]) -> Profiles:
    """Each leaf is one profile. Only the model's own genes were kept."""
    genes = Genes.named(schema["genes"], schema["gene_ids"], schema["gene_symbols"])
    sizes = summaries["sizes"].clamp_min(1)
    molecules = sizes * summaries["depth_trends"][:, 1].exp()
    shares = summaries["shares"]
    shares = shares + (shares.mean(0) + 1e-7) / (sizes[:, None] + 1)  # no gene is ever impossible
    return Profiles(
        [list(names) for names in genes],
        normalize(shares, 1).log().half(),
        torch.arange(len(sizes)),
        sizes,
        molecules,
        summaries["centres"],
        summaries["decoded_centres"],
    )


STEPS = [_from_1, _from_2]
