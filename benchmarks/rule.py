"""Fits the merge rule: to each half of the cell suite, and to all of it."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from benchmarks.runner import Job
from benchmarks.suite import HALF_OF, HALVES, NOT_UMIS, SUITE, Task
from scvi_cplmix import CplMixVI, datasets
from scvi_cplmix._config import Settings, TypeRule
from scvi_cplmix._data import setup
from scvi_cplmix._discovery import consensus, evidence
from scvi_cplmix._discovery.labels import compact, cross_table, one_hot
from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._fitting import start
from scvi_cplmix._seeding import seeded

# Real data never show that one population, or one gradient, must stay whole.
SIMULATIONS: list[dict[str, Any]] = [
    {"n_cells": 600, "n_genes": 2000, "n_types": 1, "state_strength": 0, "depth": (100, 300)},
    {"n_cells": 2000, "n_genes": 300, "n_types": 1, "state_strength": 0, "depth": (100, 300)},
    {"n_cells": 1500, "n_genes": 500, "n_types": 1, "state_strength": 0.8, "seed": 10},
    {"n_cells": 6000, "n_genes": 500, "n_types": 1, "state_strength": 0.8, "seed": 11},
    {"n_cells": 3000, "n_types": 30, "hierarchy": True, "seed": 12},
]
THIN_SHARE, THIN_WEIGHT, SIMULATION_WEIGHT = 0.2, 0.25, 0.5
NEARBY = (-0.15, 0, 0.15)
"""A rule is scored at these cuts, so that it cannot rest on one lucky merge."""
START, SPREAD = np.array([0.55, -0.3, -0.2, 0.0]), 0.15
N_ROUNDS, N_TRIED, N_KEPT = 7, 14, 4


class Case(NamedTuple):
    """What the arms found in one data set. None of it depends on the rule."""

    arms: list[evidence.Evidence]
    clusters: np.ndarray
    truth: np.ndarray
    """Shared clusters by reference labels."""
    weight: float
    half: str | None


def _case(task: Task, weight: float, half: str | None) -> Case:
    CplMixVI.setup_anndata(task.adata, batch_key=task.batch_key)
    dataset, schema = setup.recall(task.adata)
    settings = Settings.chosen(None, None, None, None, "default", None, 0)
    reader = Fitted.untrained(schema, settings, dataset).reader(dataset)
    with seeded(100):
        begun = start.fit_features(reader, reader.training_rows(), np.zeros(0, int), settings)
        sample = begun.sample
        candidates = start.neighbours(reader, sample.cells.type_features)
        arms = start.views(reader, begun, candidates).evidence(TypeRule())
    clusters = consensus.shared_clusters(arms)
    return Case(
        arms, clusters, cross_table(clusters, compact(task.truth[sample.rows])), weight, half
    )


def _rule(values: np.ndarray) -> TypeRule:
    """The last value is the score of a usual border, which the other three then leave alone."""
    links, effect, sample, usual = values
    intercept = usual - 1.3 + 2.5 * links + 2.9 * effect - 8 * sample
    weights = {"links": links, "effect": effect, "sample": sample, "intercept": intercept}
    return TypeRule(**{name: round(weight, 2) for name, weight in weights.items()})


def _ari_and_f1(table: np.ndarray) -> float:
    pairs = [(x * (x - 1)).sum() for x in (table, table.sum(1), table.sum(0), table.sum())]
    chance = pairs[1] * pairs[2] / pairs[3]
    room = (pairs[1] + pairs[2]) / 2 - chance
    f1 = 2 * table / (table.sum(1, keepdims=True) + table.sum(0))
    return ((pairs[0] - chance) / room if room > 0.5 else 1) + f1[
        linear_sum_assignment(f1, maximize=True)
    ].sum() / table.shape[1]


def _value(rule: TypeRule, cases: list[Case]) -> float:
    trees = [consensus.agree(case.arms, case.clusters, rule)[0] for case in cases]
    return sum(
        case.weight * _ari_and_f1(one_hot(tree.groups_at(score)) @ case.truth)
        for case, tree in zip(cases, trees, strict=True)
        for score in NEARBY
    )


def fit(cases: list[Case]) -> TypeRule:
    """The rule with the best ARI plus macro-F1, by the cross-entropy method."""
    rng, centre = np.random.default_rng(0), START
    for done in range(N_ROUNDS):
        tried = centre + rng.normal(0, SPREAD * 0.8**done, (N_TRIED, len(centre)))
        centre = tried[np.argsort([-_value(_rule(x), cases) for x in tried])[:N_KEPT]].mean(0)
    return _rule(centre)


def run(options: Namespace) -> None:
    """Write the three rules as JSON."""
    cases = [
        _case(Task(datasets.simulate(**x), None, 0), SIMULATION_WEIGHT, None) for x in SIMULATIONS
    ]
    for name in SUITE:
        cases.append(_case(Task.read(options.data, Job(name, "", 0)), 1, HALF_OF[name]))
        if name not in NOT_UMIS:
            thin = Task.read(options.data, Job(f"{name}@{THIN_SHARE}", "", 0))
            cases.append(_case(thin, THIN_WEIGHT, HALF_OF[name]))
    rules = {
        f"without_{half}": fit([case for case in cases if case.half != half]) for half in HALVES
    }
    rules["all"] = fit(cases)
    options.out.write_text(
        json.dumps({name: asdict(rule) for name, rule in rules.items()}, indent=2) + "\n"
    )
