"""Long runs in plain torch, which pause now and then to be scored."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.optim import Optimizer

from scvi_cplmix._seeding import seeded
from scvi_cplmix._train.schedule import Schedule

N_STAGES = 10
N_REHEARSALS = 3
"""Libraries set themselves up in the first steps on a GPU, which cannot be recorded."""


@contextmanager
def on_best_device(seed: int) -> Iterator[torch.device]:
    """The GPU if there is one, seeded, and with the fastest products that the hardware has."""
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with seeded(seed, device):
            yield device
    finally:
        torch.set_float32_matmul_precision(precision)


def stages(n_steps: int) -> list[range]:
    """The steps of a run, in parts of equal length."""
    ends = sorted({n_steps * stage // N_STAGES for stage in range(N_STAGES + 1)})
    return [range(*pair) for pair in pairwise(ends)]


def descend(loss: Callable[[], Tensor], optimizer: Optimizer) -> None:
    """Take one step."""
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()


def repeat(
    step: Callable[[], None],
    optimizer: Optimizer,
    n_steps: int,
    on_host: Callable[[], None] = lambda: None,
) -> None:
    """Call `on_host` and then `step`, again and again.

    A GPU would mostly wait for Python, so there the step is recorded once and replayed. Only
    tensors may change from step to step, and only in place.
    """
    if optimizer.param_groups[0]["params"][0].is_cuda and n_steps > N_REHEARSALS:
        for group in optimizer.param_groups:
            group["capturable"] = True
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            repeat(step, optimizer, N_REHEARSALS, on_host)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
        step, n_steps = graph.replay, n_steps - N_REHEARSALS
    for _ in range(n_steps):
        on_host()
        step()


def follow(schedule: Schedule, learning_rate: float) -> Iterator[int]:
    """Train a mixture, and yield the number of steps done after each stage."""
    optimizer, scheduler = schedule.optimizer(learning_rate)
    step = partial(descend, lambda: schedule.step()[0], optimizer)
    for stage in stages(schedule.progress.steps_planned):
        repeat(step, optimizer, len(stage))
        schedule.progress.steps_done = stage.stop
        scheduler.step()
        yield stage.stop
