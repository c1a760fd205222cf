"""Runs each job in a process of its own, and keeps the results in a CSV file that resumes."""

import multiprocessing
import os
import resource
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import pandas as pd

COLUMNS = ["dataset", "method", "seed", "metric", "value"]
# Imported once, ahead of all jobs, so that no method's time includes them.
PRELOADED = ["scanpy", "scvi", "umap", "torch._dynamo"]

T = TypeVar("T")


class Job(NamedTuple):
    """One method on one data set with one seed."""

    dataset: str
    method: str
    seed: int


Measure = Callable[[Job], dict[str, float]]


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result of `work`, and the seconds it took."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def chosen(
    kind: str, asked: list[str] | None, known: Iterable[str], default: Iterable[str] = ()
) -> list[str]:
    """The names that were asked for; else the `default`; else all."""
    for name in set(asked or ()) - set(known):
        sys.exit(f"There is no {kind} {name!r}. Choose from: {', '.join(known) or 'nothing'}.")
    return list(asked or default or known)


def grid(options: Namespace, datasets: list[str], methods: list[str]) -> list[Job]:
    """Every method on every data set, one seed after the other."""
    return [Job(d, m, seed) for seed in options.seeds for d in datasets for m in methods]


def task_grid(options: Namespace, methods_of: dict[str, list[str]]) -> list[Job]:
    """The same, where each data set has methods of its own."""
    known = dict.fromkeys(method for methods in methods_of.values() for method in methods)
    datasets = chosen("data set", options.datasets, methods_of)
    jobs = grid(options, datasets, chosen("method", options.methods, known))
    return [job for job in jobs if job.method in methods_of[job.dataset]]


def summarise(path: Path, metric: str | None) -> pd.DataFrame:
    """Each method's mean of all metrics, or of one `metric` on each data set."""
    results = read_results(path)
    if metric is not None:
        return results[results["metric"] == metric].pivot_table("value", "dataset", "method")
    return results.pivot_table("value", ["method", "dataset"], "metric").groupby("method").mean()


def read_results(path: Path) -> pd.DataFrame:
    """The rows of a results file. Names stay text, even ``NA`` or ``007``."""
    results = pd.read_csv(path, converters={"dataset": str, "method": str})
    if list(results.columns) != COLUMNS:
        raise ValueError(f"{path} is no results file: its columns must be {','.join(COLUMNS)}.")
    return results


def run_jobs(jobs: Iterable[Job], measure: Measure, out: Path) -> None:
    """Add the metrics of every job that `out` does not hold yet."""
    if not out.exists():
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(",".join(COLUMNS) + "\n")
    done = set(read_results(out)[COLUMNS[:3]].itertuples(index=False, name=None))
    os.environ["NUMBA_THREADING_LAYER"] = "workqueue"  # its OpenMP layer cannot be forked
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    for job in jobs:
        if job in done:
            continue
        # scvi-tools keeps every AnnData alive, and peak memory is counted per process.
        with ProcessPoolExecutor(1, context) as process:
            metrics = process.submit(_with_peak_memory, measure, job).result()
        rows = pd.DataFrame([(*job, *metric) for metric in metrics.items()], columns=COLUMNS)
        results = pd.concat([frame for frame in (read_results(out), rows) if len(frame)])
        results.to_csv(staged := out.with_suffix(".staged"), index=False, float_format="%.5g")
        staged.replace(out)
        print(*job, *(f"{name}={value:.3f}" for name, value in metrics.items()), flush=True)


def _with_peak_memory(measure: Measure, job: Job) -> dict[str, float]:
    metrics = measure(job)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {**metrics, "peak_memory_mb": peak / 2 ** (20 if sys.platform == "darwin" else 10)}
