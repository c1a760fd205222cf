"""Repeatable randomness that leaves the user's random state alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import torch

CPU = torch.device("cpu")


def reseed(seed: int, device: torch.device) -> None:
    """Seed torch on the CPU and on `device`, and Python's generator, which igraph draws from."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device != CPU:
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """:func:`reseed`, and restore the generators afterwards. No other device is woken."""
    python_state = random.getstate()
    with torch.random.fork_rng([device] * (device != CPU), device_type=device.type):
        reseed(seed, device)
        try:
            yield
        finally:
            random.setstate(python_state)
