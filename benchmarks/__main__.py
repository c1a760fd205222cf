"""`python -m benchmarks COMMAND`: see docs/benchmarks."""

import argparse
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks.runner import run_jobs, summarise

IMAGE_RESULTS = [Path(__file__).parent / "results" / f"images_{x}.csv" for x in ("gpu", "cpu")]
SUITES = {
    "cells": "types in labelled h5ad files",
    "counts": "molecules that the model was not shown",
    "coupling": "with and without the coupled arms",
    "integration": "the embedding of data with batches",
    "images": "MNIST and dSprites",
    "graphs": "the graph priors",
    "planted": "simulations with a known number of types",
    "mapping": "known labels, new cells and new types",
    "doublets": "the score of each cell against Scrublet's",
    "modalities": "RNA with proteins, peaks or electrophysiology",
    "conditions": "the tests between groups of samples",
    "speed": "whole jobs against time and memory",
}


def parser() -> argparse.ArgumentParser:
    """The command line."""
    top = argparse.ArgumentParser("python -m benchmarks")
    commands = top.add_subparsers(dest="command", required=True)
    for name, purpose in SUITES.items():
        suite = commands.add_parser(name, help=purpose)
        suite.add_argument("--data", type=Path, required=name != "planted", help="the data folder")
        suite.add_argument("--datasets", nargs="+")
        suite.add_argument("--methods", nargs="+")
        suite.add_argument("--seeds", nargs="+", type=int, default=[0])
        suite.add_argument("--out", type=Path, required=True, help="a CSV file, which resumes")
    claims = commands.add_parser("claim", help="test one claim of the paper's supplement")
    claims.add_argument("section", choices=[*"AFGHI", "convergence"])
    claims.add_argument("--data", type=Path, required=True)
    claims.add_argument("--out", type=Path, required=True, help="the figure to write")
    claims.add_argument(
        "--results", nargs="+", type=Path, default=IMAGE_RESULTS, help="for H and convergence"
    )
    rule = commands.add_parser("rule", help="fit the merge rule")
    rule.add_argument("--data", type=Path, required=True)
    rule.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    commands.choices["cells"].add_argument(
        "--thin", nargs="+", type=float, help="keep these shares of the counts"
    )
    commands.choices["cells"].add_argument(
        "--paper-epochs", type=int, default=1000, help="for the paper's methods; it uses 10,000"
    )
    for images in (commands.choices["images"], claims):
        images.add_argument("--effort", type=float, default=1, help="a factor on the steps")
        images.add_argument("--n-images", type=int, help="use only the first images")
    summary = commands.add_parser("summary", help="means of a results file")
    summary.add_argument("results", type=Path)
    summary.add_argument("--metric", help="show this metric for each data set")
    return top


def main() -> None:
    """Run one command."""
    options = parser().parse_args()
    if options.command == "summary":
        print(summarise(options.results, options.metric).round(3).to_string())
    elif options.command in ("claim", "rule"):
        import_module("benchmarks.rule" if options.command == "rule" else "benchmarks.claims").run(
            options
        )
    else:
        module = "images.suite" if options.command == "images" else options.command
        suite = import_module(f"benchmarks.{module}")
        run_jobs(suite.jobs(options), partial(suite.measure, options), options.out)


if __name__ == "__main__":
    main()
