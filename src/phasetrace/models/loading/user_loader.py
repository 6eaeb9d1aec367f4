"""Load a checkpoint with a user's own function, which takes its path and returns a torch module."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from phasetrace.checkpoints.load_options import Loader, LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.errors import CheckpointError, InputError, first_line, is_disk_full
from phasetrace.models.loading.device_map import choose_device
from phasetrace.models.plain.adapter import as_language_model
from phasetrace.models.temporary_modes import fork_random_state
from phasetrace.models.weight_fingerprint import fingerprint_weights
from phasetrace.runs.records import digest
from phasetrace.user_code.fingerprint import code_fingerprint
from phasetrace.user_code.imports import import_object

# These leave complex buffers, such as rotary tables, as they are. `to(dtype)` would drop their imaginary parts.
_CASTS = {"float32": "float", "float64": "double", "float16": "half", "bfloat16": "bfloat16"}
# The fingerprints of the loaders that have been seen to set every weight.
_checked: set[str] = set()


def with_imported_loader(options: LoadOptions) -> LoadOptions:
    """Return the options with their loader as a function, and with the fingerprint of its code."""
    if options.loader is None or isinstance(options.loader, Loader):
        return options
    loader = options.loader if callable(options.loader) else import_object(options.loader, Path())
    if not callable(loader):
        raise InputError(f"The loader {options.loader} is not a function.")
    code = digest([code_fingerprint(loader), options.lm_head, options.blocks])
    return replace(options, loader=Loader(loader, code))


def load_with_loader(files: ModelFiles, linked: Path, options: LoadOptions) -> Any:
    """Return the loader's model, on the chosen device and in the chosen dtype. `linked` has links to the files."""
    assert files.source and isinstance(options.loader, Loader)
    is_new = options.loader.fingerprint not in _checked
    # The original's path, since a loader may read files beside it. A followed trainer may have deleted it by now.
    paths = [files.source, linked / "state" / files.source.name]
    with_other_seed = fingerprint_weights(_call(options, paths, seed=1)) if is_new else None
    model = _call(options, paths, seed=0)
    if is_new and fingerprint_weights(model) != with_other_seed:
        raise InputError(
            f"The loader leaves weights random: two loads of {files.source.name} differ. With strict=False, "
            "load_state_dict skips names that do not match, such as those with torch.compile's prefix _orig_mod."
        )
    _checked.add(options.loader.fingerprint)
    model = getattr(model, _CASTS[options.weights_dtype])().to(choose_device(options.device)).eval()
    return as_language_model(model, options.lm_head, options.blocks)


def _call(options: LoadOptions, paths: list[Path], seed: int) -> torch.nn.Module:
    assert isinstance(options.loader, Loader)
    path, *others = paths
    try:
        with fork_random_state(torch.device("cpu"), seed):
            model = options.loader.function(str(path))
    except Exception as error:
        if others and not all(
            (path / inner.relative_to(others[0])).exists() for inner in [others[0], *others[0].rglob("*")]
        ):
            return _call(options, others, seed)
        if is_disk_full(error):
            raise
        raise CheckpointError(f"The loader fails with {type(error).__name__}: {first_line(error)}") from error
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"The loader must return a torch.nn.Module; not a {type(model).__name__}.")
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError("The loader leaves weights on the meta device, where they have no values.")
    return model
