"""Read a model from a checkpoint's files, and make sure that they stay in place and unchanged while it needs them."""

import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.file_digests import LocalFile
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.errors import CheckpointError
from phasetrace.models.loading import loader
from phasetrace.models.loading.device_map import is_offloaded
from phasetrace.models.loading.user_loader import load_with_loader


def read_model(
    files: ModelFiles, downloads: Downloads, options: LoadOptions, *, to_train: bool
) -> tuple[Any, Any, list[str]]:
    """Return the model, its tokenizer and the loader's warnings.

    Temporary folders are deleted at once, unless the model is offloaded. They then last as long as it does.
    """
    with ExitStack() as folders:
        folder = folders.enter_context(downloads.linked_folder(files))

        def scratch_folder() -> Path:
            return folders.enter_context(downloads.scratch())

        if files.source:
            model, tokenizer = load_with_loader(files, folder, options), loader.load_tokenizer(folder, options)
            notes: list[str] = []
        else:
            model, tokenizer, notes = loader.load_model(folder, scratch_folder, options, to_train=to_train)
        require_unchanged(files)
        if is_offloaded(model):
            weakref.finalize(model, folders.pop_all().close)
    return model, tokenizer, notes


def require_unchanged(files: ModelFiles) -> None:
    """Raise a `CheckpointError` if one of a checkpoint's local files has changed since it was listed."""
    if changed := [file.name for file in files.files.values() if isinstance(file, LocalFile) and file.has_changed()]:
        raise CheckpointError(f"Its {changed[0]} changed while it was being read. Run again once it is saved.")
