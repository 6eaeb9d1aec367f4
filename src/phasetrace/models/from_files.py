"""Load an `LM` from a checkpoint's files, and keep them in place for as long as it needs them."""

import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles, locate
from phasetrace.checkpoints.series import ModelSource, one_checkpoint
from phasetrace.errors import CheckpointError, warn
from phasetrace.models.lm import LM
from phasetrace.models.loading import loader
from phasetrace.models.loading.device_map import is_offloaded
from phasetrace.models.loading.user_loader import load_with_loader


def load_checkpoint(source: ModelSource, options: LoadOptions, *, to_train: bool = False) -> LM:
    """Find one checkpoint, download it to the hub's cache if need be, and load it. Errors and warnings name it."""
    checkpoint = one_checkpoint(source)
    try:
        files = locate(checkpoint, options)
        with Downloads(keep=True) as downloads:
            downloads.fetch(files)
            lm, notes = load_from_files(files, downloads, options, to_train=to_train)
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint.address}: {error}") from error
    for note in [*files.notes, *notes]:
        warn(f"{checkpoint.address}: {note}")
    if not files.adapted:
        # Instead of the temporary folder that it was loaded from, since an adapter names its base by this.
        lm.model.name_or_path = lm.model.config.name_or_path = checkpoint.source
    return lm


def load_from_files(
    files: ModelFiles, downloads: Downloads, options: LoadOptions, *, to_train: bool = False
) -> tuple[LM, list[str]]:
    """Load a checkpoint whose files have been fetched. Return it with the loader's warnings."""
    model, tokenizer, notes = _read_model(files, downloads, options, to_train=to_train)
    lm = LM(model, tokenizer, batch_tokens=options.batch_tokens)
    lm.memory_limit, lm.offloaded_files = options.memory_bytes, files if is_offloaded(model) else None
    # So that the sampler knows of the memory limit.
    lm.replace_model(lm.model)
    return lm, notes


def load_without_weights(files: ModelFiles, options: LoadOptions, downloads: Downloads) -> LM:
    """Load only a checkpoint's tokenizer and config. The result can encode text, but not run."""
    downloads.fetch(small_files := files.without_weights())
    with downloads.linked_folder(small_files) as folder:
        return LM(*loader.load_weightless(folder, options))


def _read_model(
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
        files.require_unchanged()
        if is_offloaded(model):
            weakref.finalize(model, folders.pop_all().close)
    return model, tokenizer, notes
