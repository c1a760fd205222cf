"""How the package speaks to its users."""

import logging
import warnings
from collections.abc import Iterable

from tqdm.auto import tqdm

SECONDS_WITHOUT_PROGRESS = 3

# Under scvi-tools' logger, so that `scvi.settings.verbosity` governs it.
logger = logging.getLogger("scvi.cplmix")


class InputError(ValueError):
    """Data or arguments that the model cannot use. The message names the cause and the fix."""


def warn(message: str) -> None:
    """Tell the user about something that may change their reading of the results."""
    warnings.warn(message, UserWarning, stacklevel=3)


def progress(task: str, n_cells: int, is_wanted: bool = True) -> tqdm:
    """A bar that appears only if the work takes long, and scvi-tools' verbosity allows it."""
    is_silent = not (is_wanted and logger.isEnabledFor(logging.INFO))
    return tqdm(
        desc=task,
        total=n_cells,
        unit="cell",
        delay=SECONDS_WITHOUT_PROGRESS,
        leave=False,
        disable=is_silent,
    )


def examples(names: Iterable[object], n_shown: int = 3) -> str:
    """The first few names, quoted."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:n_shown] + ["…"] * (len(quoted) > n_shown))
