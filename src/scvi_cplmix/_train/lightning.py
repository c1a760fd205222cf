"""Keeps Lightning from changing the user's process."""

import logging
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer


@contextmanager
def quiet() -> Iterator[None]:
    """Hide Lightning's banners and advice, so that the progress bar stands alone."""
    lightning = logging.getLogger("lightning.pytorch")
    level = lightning.level
    lightning.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(LeafSpec|available but not used).*")
            yield
    finally:
        lightning.setLevel(level)


@contextmanager
def interruptible(trainer: Trainer) -> Iterator[None]:
    """On Ctrl-C, Lightning exits the process and ignores the key from then on. Undo both."""
    handler: Callable[..., Any] | int | None = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
    finally:
        if trainer.interrupted and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
