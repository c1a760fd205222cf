"""A GPU would mostly wait for Python. So a step is recorded once as a CUDA graph, and replayed."""

from collections.abc import Callable
from typing import TypeVar

import torch

N_REHEARSALS = 3
"""Libraries set themselves up in the first calls, which cannot be recorded."""

T = TypeVar("T")


def recorded(step: Callable[[], T], rehearse: Callable[[], object]) -> Callable[[], T]:
    """A fast `step`, whose results are the same tensors each time, with new values.

    Only tensors may change between calls, and only in place.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(N_REHEARSALS):
            rehearse()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        results = step()

    def replay() -> T:
        graph.replay()
        return results

    return replay
