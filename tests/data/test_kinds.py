"""Features that only their names tell from genes, and names that R has rewritten."""

import re

import anndata
import numpy as np
import pandas as pd
import pytest

from scvi_cplmix._data.kinds import kinds_by_name
from tests.helpers import assert_same_probabilities, trained, untrained

NAMES = {
    "controls": [
        "NegPrb3", "Negative10", "SystemControl197", "FalseCode2", "NegProbe-WTX", "Blank-37",
        "blank_1", "Blank3", "BLANK_0006", "NegControlProbe_00042", "NegControlCodeword_0500",
        "UnassignedCodeword_0001", "DeprecatedCodeword_0159", "Intergenic_Region_10000",
        "antisense_PROKR2", "ERCC-00002", "gSpikein-ERCC-00012",
    ],
    "protein": [
        "CD3|CD3E|AHS0033|pAbO", "CD4:SK3|CD4|AHS0032|pAbO", "CD8_TotalSeqB", "ADT_CD19",
        "IgG1_control_TotalSeqC", "CD14_PROT", "CD56-ADT", "CD45RA-AB", "anti-human CD25",
        "Hu.CD3_UCHT1", "HuMs.CD44", "Isotype_MOPC.21", "IgG2a_control",
    ],
    "tags": ["Hashtag1", "HTO_A", "HTO3", "CMO301", "SampleTag01_hs|stAbO", "Hashtag2_TotalSeqC"],
    "peaks": ["chr1:10109-10357", "chrX-180730-181630", "1:816-1200", "GL000194.1:55810-56693"],
    "gene": [
        "ERCC1", "ERCC6L2", "NEGR1", "neg-1", "adt-1", "ADTRP", "ADT1", "BLNK", "H2-Ab1", "abd-A",
        "AB019441.29", "ANTXR1", "CITED2", "PROS1", "HTR2A", "CD8A", "CD3E-AS1", "CHRNA1", "CMO1",
        "RP11-34P13.7", "HLA-DRA", "1110002E22Rik", "ENSG00000141510.17", "1-Mar", "44256",
        "CD3E|NM_000733.3|Reference_end", "GRCh38_ABCA1", "Ms4a1", "IGHG1", "ms(2)34Fe",
    ],
}  # fmt: skip


def as_r_writes(name):
    return re.sub(r"^(?=\d)", "X", re.sub(r"[^\w.]", ".", name))


def as_seurat_writes(name):
    return re.sub(r"[_|]", "-", name)


@pytest.mark.parametrize("spelling", [str, str.upper, as_r_writes, as_seurat_writes])
@pytest.mark.parametrize("kind", NAMES)
def test_names_tell_their_kind(kind, spelling):
    names = pd.Index(map(spelling, NAMES[kind]))
    assert dict(zip(names, kinds_by_name(names), strict=True)) == dict.fromkeys(names, kind)


@pytest.mark.parametrize("in_column", [False, True])
def test_features_that_are_no_genes_change_nothing(adata, model, probabilities, in_column):
    others = [name for kind in NAMES.keys() - {"gene"} for name in NAMES[kind]]
    values = 900 * np.eye(len(others))[np.arange(300) % len(others)]
    var = pd.DataFrame({"highly_variable": True}, [*others, *adata.var_names])
    if in_column:
        var = var.assign(feature_name=var.index).set_axis([f"id{k}" for k in range(len(var))])
    mixed = anndata.AnnData(np.hstack([values, adata.X.toarray()]), adata.obs, var)
    assert_same_probabilities(trained(mixed), probabilities)
    assert_same_probabilities(model, probabilities, mixed)


def test_antibodies_known_by_name_can_be_a_modality(adata):
    adata.var_names = [*NAMES["protein"], *adata.var_names[len(NAMES["protein"]) :]]
    model = trained(adata, {"modality_keys": {"protein": "protein"}}, 1)
    assert list(model.predict_modality("protein")) == NAMES["protein"]


@pytest.mark.filterwarnings("error:The data hold")
@pytest.mark.parametrize("spelling", [as_r_writes, as_seurat_writes])
def test_rewritten_names_match_both_ways(adata, probabilities, spelling):
    forms = "HLA-D{}", "{}SK", "RP11-{}P13.7", "hg19_G{}", "C{}/orf"
    adata.var_names = [forms[k % 5].format(k) for k in range(200)]
    rewritten = adata.copy()
    rewritten.var_names = list(map(spelling, adata.var_names))
    for reference, query in ((adata, rewritten), (rewritten, adata)):
        model = trained(reference)
        assert_same_probabilities(model, probabilities, query[:, ::-1])
        found = model.get_normalized_expression(gene_list=query.var_names[:5])
        assert list(found) == list(reference.var_names[:5])


def test_names_that_differ_only_in_punctuation_are_not_mixed_up(adata, probabilities):
    adata.var_names = ["A-1", "A.1", "A_1", *adata.var_names[3:]]
    model = trained(adata)
    assert_same_probabilities(model, probabilities, adata[:, ::-1])
    with pytest.warns(UserWarning, match="198 of the model's 200"):
        model.annotate(adata[:, 2:].copy())


@pytest.mark.parametrize("name", ["MT.CO1", "mt.Nd1", "GRCh38-MT-CO1"])
def test_rewritten_mitochondrial_genes_are_known(adata, name):
    adata.var_names = [name, "MT1A", "DNMT.1", *adata.var_names[3:]]
    assert np.flatnonzero(untrained(adata)._dataset.genes.mitochondrial).tolist() == [0]
