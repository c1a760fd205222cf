"""Keeps Lightning from changing the user's process, and its processes in step."""

import logging
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

from scvi_cplmix._messages import InputError

T = TypeVar("T")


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


def once(trainer: Trainer, work: Callable[[], T]) -> T:
    """The result of `work`. If every process runs the user's script, the first does it for all."""
    strategy = trainer.strategy
    if not isinstance(strategy.launcher, _SubprocessScriptLauncher):
        return work()
    strategy.launcher.launch(strategy.setup_environment)
    outcome: Any = None
    if trainer.is_global_zero:
        try:
            outcome = work()
        except InputError as error:
            outcome = error
    if isinstance(outcome := strategy.broadcast(outcome), InputError):
        raise outcome
    return outcome
