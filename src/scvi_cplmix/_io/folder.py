"""The folder of a saved model, which always holds one whole model with its own cells.

A save writes into a staging folder: first the model, and then its cells. Moving the model into
place is the one step that commits it. So staged cells with no model beside them belong to the model
in the folder, and whatever else is staged was never committed.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from anndata import AnnData
from filelock import FileLock
from mudata import MuData

from scvi_cplmix._fitted.fitted import Fitted
from scvi_cplmix._io import cells, content
from scvi_cplmix._io.content import Saved
from scvi_cplmix._messages import InputError, logger


class Folder:
    """Where one model is saved. Models with different prefixes may share a path."""

    def __init__(self, path: str | os.PathLike[str], prefix: str | None = None):
        self.path = Path(path)
        self.prefix = prefix or ""
        self.model_path = self.path / f"{self.prefix}model.pt"
        self.lock_path = self.path / ".lock"
        self.staging = self.path / f".{self.prefix}staging"
        self.staged_model = self.staging / self.model_path.name

    def save(
        self,
        fitted: Fitted,
        overwrite: bool,
        data: AnnData | MuData | None,
        write_kwargs: dict[str, Any],
        save_kwargs: dict[str, Any],
    ) -> None:
        """Write the model, and any `data`. Without data, a model keeps those saved earlier."""
        if not overwrite:
            self._require_empty()
        with self._writing():
            if not overwrite:
                self._require_empty()  # another process may have been quicker
            self._replace(fitted, data, write_kwargs, save_kwargs)

    def checkpoint(self, fitted: Fitted) -> None:
        """Write the model, unless that would undo any work."""
        with self._writing():
            self.require_free(fitted)
            self._replace(fitted, None, {}, {})

    def require_free(self, fitted: Fitted) -> None:
        """Refuse the folder for checkpoints if it holds anything that this model lacks."""
        if not self.model_path.exists():
            return
        occupant = self._occupant()
        if occupant is None or occupant.progress.model_id != fitted.progress.model_id:
            held = "another model"
        elif not fitted.progress.follows(occupant.progress):
            held = "this model with edits or training that this copy of it lacks"
        else:
            return
        raise InputError(
            f"{self.path} holds {held}, which checkpoints would overwrite. Choose another "
            "`checkpoint_dir`. To resume the saved model, `CplMixVI.load` it and train it."
        )

    def model(self) -> Fitted:
        """The model alone."""
        return content.read(self.model_path).fitted()

    def model_and_data(self) -> tuple[Fitted, AnnData | MuData | None]:
        """The model, and the data that were saved with it, if any."""
        # Reading needs no right to write, and leaves no file behind.
        with FileLock(self.lock_path) if os.access(self.lock_path, os.W_OK) else nullcontext():
            saved = content.read(self.model_path)
            path = self._data_path(saved)
            return saved.fitted(), None if path is None else cells.read(path)

    def _require_empty(self) -> None:
        ours = {self.lock_path, self.staging}
        if self.path.is_file() or set(self.path.glob("*")) - ours:
            raise InputError(
                f"{self.path} already exists. Pass `overwrite=True`, or another folder."
            )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.lock_path):
            self._clear_staging()  # of a save that was killed
            try:
                yield
            finally:
                self._clear_staging()

    def _replace(
        self,
        fitted: Fitted,
        data: AnnData | MuData | None,
        write_kwargs: dict[str, Any],
        save_kwargs: dict[str, Any],
    ) -> None:
        earlier = self._occupant()
        earlier_data = earlier and self._data_path(earlier)
        data_file = None if data is None else cells.file_name(data)
        if earlier and earlier_data and earlier.progress.model_id == fitted.progress.model_id:
            data_file = data_file or earlier.data_file
        model = content.serialised(fitted, data_file, save_kwargs)
        try:
            self.staging.mkdir()
            self.staged_model.write_bytes(model)
            if data is not None:
                cells.write(data, self.staging / f"{self.prefix}{data_file}", write_kwargs)
            self.staged_model.replace(self.model_path)
        except (OSError, RuntimeError) as error:
            raise OSError(
                f"Nothing was saved to {self.path}, and what was there is whole: {error}"
            ) from error
        if earlier and earlier_data and earlier.data_file != data_file:
            # It may be the only copy of those cells, so it is not deleted.
            name = f"{self.prefix}replaced_{earlier.progress.model_id[:8]}{earlier_data.suffix}"
            aside = earlier_data.replace(self.path / name)
            logger.info(f"The data of the model that was replaced are now in {aside}.")

    def _clear_staging(self) -> None:
        """Move the cells of a committed save into place, and delete all else."""
        if not self.staging.exists():
            return
        is_committed = not self.staged_model.exists()
        # The staged model goes last, since the cells would count as committed without it.
        for path in set(self.staging.iterdir()) - {self.staged_model}:
            if is_committed:
                path.replace(self.path / path.name)
            else:
                path.unlink()
        shutil.rmtree(self.staging)

    def _occupant(self) -> Saved | None:
        with suppress(InputError):
            return content.read(self.model_path)
        return None

    def _data_path(self, saved: Saved) -> Path | None:
        if saved.data_file not in cells.FILE_NAMES:
            return None
        name = f"{self.prefix}{saved.data_file}"
        places = [self.path] if self.staged_model.exists() else [self.staging, self.path]
        return next((place / name for place in places if (place / name).exists()), None)
