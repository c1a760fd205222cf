"""Imports follow the path of the data."""

import ast
from pathlib import Path

import pytest

import scvi_cplmix

ROOT = Path(scvi_cplmix.__file__).parent
ORDER = [
    "_messages", "_seeding", "_config", "_data", "_correction", "_features", "_discovery", "_nn",
    "_graph", "_taxonomy", "_fitted", "_scvi", "_io", "_query", "_analysis", "_statistics",
    "_train", "_fitting", "_model", "datasets", "pl",
]  # fmt: skip


@pytest.mark.parametrize("step", ORDER)
def test_a_step_imports_only_public_names_of_earlier_steps(step):
    paths = [*ROOT.glob(f"{step}.py"), *ROOT.glob(f"{step}/*.py")]
    assert paths
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("scvi_cplmix"):
            names, folder = [alias.name for alias in node.names], node.module.split(".")[1:2]
            assert set(folder or names) <= set(ORDER[: ORDER.index(step) + 1])
            assert not (folder and any(name.startswith("_") for name in names))
