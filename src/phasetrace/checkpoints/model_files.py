"""Choose the files that a checkpoint loads from: one set of weights, its config, a tokenizer and any adapter."""

import re
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from phasetrace.checkpoints import hub
from phasetrace.checkpoints.file_digests import HubFile, LocalFile, StoredFile
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.merge_advice import how_to_merge
from phasetrace.checkpoints.published_series import published_series_of
from phasetrace.checkpoints.series import one_checkpoint
from phasetrace.checkpoints.state_files import DCP_METADATA, all_files, state_dict_files
from phasetrace.console import join_and
from phasetrace.data.step_names import STATE_SUFFIXES
from phasetrace.errors import CheckpointError, InputError
from phasetrace.runs.records import Checkpoint, Weights, digest
from phasetrace.runs.storage.atomic_files import read_json

HOW_TO_CHOOSE = (
    "Name the weights that the adapter applies to with --base, which may be this folder. "
    "To measure the whole weights alone, move the adapter out of the folder."
)

# A model's files, by their paths within its folder or repository.
FilesByName = dict[str, StoredFile]

# In the order in which transformers looks for them.
_SINGLE_FILES = {"safetensors": "model.safetensors", "bin": "pytorch_model.bin"}
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|[^/]+\.(model|tiktoken)")
_TOKENIZER_SETTINGS = re.compile(
    r"tokenizer_config\.json|special_tokens_map\.json|added_tokens\.json|merges\.txt|chat_template\.(jinja|json)"
    r"|additional_chat_templates/[^/]+\.jinja"
)
_LORA_META = "lora_train_meta.json"
_GENERATION = re.compile(r"generation_config\.json")
_CODE = re.compile(r"[^/]+\.py")


@dataclass(frozen=True)
class ModelFiles:
    """The exact files that one checkpoint loads from. Nothing else is loaded.

    Attributes:
        files: Each file by its path in the folder that transformers is shown. `model/`, `tokenizer/` and `adapter/` are
            loaded. `shards/` has shards that lie beside a single weight file and must equal it. `original/` has the
            base of an adapter that lies beside whole weights, or only a config if it names no other base. `lora/` has
            the settings of LoRA factors that are saved among the whole weights. `state/` has a bare state dict, or what
            a user's loader reads.
        notes: Remarks for the user about the choice of files.
        corrected: Whether to use a second fingerprint, because results under the first are from a load that dropped
            some of the tensors.
        source: The path that a user's loader is given, if there is one.
        loader_code: The fingerprint of that loader.
    """

    files: FilesByName
    notes: list[str] = field(default_factory=list)
    corrected: bool = False
    source: Path | None = None
    loader_code: str = ""

    @property
    def adapted(self) -> bool:
        """Whether the checkpoint is an adapter on a base model."""
        return any(path.startswith("adapter/") for path in self.files)

    def without_weights(self) -> "ModelFiles":
        """Return the same files less the weights, which leaves the configs and the tokenizer."""
        kept = {
            path: file
            for path, file in self.files.items()
            if not path.endswith(_WEIGHT_SUFFIXES) and not path.startswith("state/")
        }
        return replace(self, files=kept)

    def hub_files(self) -> list[HubFile]:
        """Return the files that are on the hub, with one entry for each distinct content."""
        return list({file.digest: file for file in self.files.values() if isinstance(file, HubFile)}.values())

    def require_unchanged(self) -> None:
        """Raise a `CheckpointError` if one of the local files has changed since it was listed."""
        if changed := [file.name for file in self.files.values() if isinstance(file, LocalFile) and file.has_changed()]:
            raise CheckpointError(f"Its {changed[0]} changed while it was being read. Run again once it is saved.")

    def weights(self) -> Weights:
        """Return the fingerprint of all the files and any loader's code, with the digest of each weight file.

        This reads every local file whose digest is not cached.
        """
        digests = {path: file.digest for path, file in self.files.items()}
        digests |= {"loader": self.loader_code} if self.source else {}
        part = "adapter/" if self.adapted else "model/"
        weight_digests = {
            path.removeprefix(part): value
            for path, value in digests.items()
            if path.startswith(part) and path.endswith(_WEIGHT_SUFFIXES)
        }
        if state := [path for path in digests if path.startswith("state/")]:
            # By position, since the same weights under another name are still a copy.
            weights = [path for path in state if path.endswith((*STATE_SUFFIXES, ".distcp"))] or state
            weight_digests = {f"state/{index}": digests[path] for index, path in enumerate(weights)}
        return Weights(digest([digests] if self.corrected else digests), weight_digests, self.adapted, self.notes)


def locate(checkpoint: Checkpoint, options: LoadOptions, *, needs_tokenizer: bool = True) -> ModelFiles:
    """Choose the files to load for a checkpoint, or raise `CheckpointError` if some are missing.

    This downloads no weights, and at most a small JSON file.
    """
    source = Path(checkpoint.source)
    if options.loader:
        if not source.is_absolute() and not source.exists():
            raise CheckpointError("A --loader reads local files, and there is none of this name.")
        tokenizer = _tokenizer_files(checkpoint, {}, {}, options, False) if options.tokenizer else {}
        parts = {"state": dict[str, StoredFile](all_files(source)), "tokenizer": tokenizer}
        return ModelFiles(_in_parts(parts), source=source, loader_code=getattr(options.loader, "fingerprint", ""))
    saved = {} if source.is_file() else _list_files(checkpoint)
    is_hugging_face = ("config.json" in saved and _layouts(saved)) or any("adapter_config" in name for name in saved)
    state = {} if is_hugging_face else state_dict_files(source)
    # The per-rank files of verl and DeepSpeed hold shards, and are merged by their own tools.
    if DCP_METADATA in state or (state and not how_to_merge(source)):
        return _with_architecture(checkpoint, saved, dict(state), options, needs_tokenizer)
    notes: list[str] = []
    adapter_folder = next((prefix for prefix in ("", "lora_adapter/") if f"{prefix}adapter_config.json" in saved), None)
    base, adapter, original = saved, {}, {}
    if adapter_folder is not None:
        adapter = _adapter_files(saved, adapter_folder)
        if options.base or not _layouts(saved):
            try:
                base = _base_listing(adapter["adapter_config.json"], options)
            except CheckpointError:
                # verl's `hf_model` holds the base and the adapter in one.
                whole = replace(checkpoint, source=str(Path(checkpoint.source) / "huggingface"))
                if options.base or not (Path(whole.source).is_dir() and _layouts(_list_files(whole))):
                    raise
                return locate(whole, options, needs_tokenizer=needs_tokenizer)
        elif "config.json" in saved:
            original = _original_files(saved, adapter_folder, options, notes)
    if not _layouts(base) and (advice := how_to_merge(Path(checkpoint.source))):
        raise CheckpointError(advice)
    if "config.json" not in base:
        raise CheckpointError("It has no config.json, so it is not a Hugging Face model.")
    weights, shards = _weight_files(base, options.weights, notes)
    model = {"config.json": base["config.json"], **weights, **_code_files(base, options)}
    # Many chat models declare the token that ends a turn only here.
    model |= _matching({**base, **saved}, _GENERATION)
    tokenizer = _tokenizer_files(checkpoint, saved, base, options, needs_tokenizer)
    tokenizer = {"config.json": base["config.json"], **tokenizer} if tokenizer else {}
    parts = {"model": model, "tokenizer": tokenizer, "adapter": adapter, "shards": shards, "original": original}
    parts["lora"] = {} if adapter else _lora_settings(checkpoint)
    return ModelFiles(_in_parts(parts), notes)


def _in_parts(parts: Mapping[str, FilesByName]) -> FilesByName:
    return {f"{part}/{name}": file for part, files in parts.items() for name, file in files.items()}


def _with_architecture(
    checkpoint: Checkpoint, saved: FilesByName, state: FilesByName, options: LoadOptions, needs_tokenizer: bool
) -> ModelFiles:
    """Return the files of a bare state dict, with the config of `--base` or else its own."""
    base = _list_files(one_checkpoint(options.base)) if options.base else saved
    if "config.json" not in base:
        raise CheckpointError(
            "It has weights but no config.json. Name a Hugging Face model of the same architecture with --base, or "
            "your own function that loads it with --loader model.py:load."
        )
    model = {"config.json": base["config.json"], **_matching(base, _GENERATION), **_code_files(base, options)}
    tokenizer = _tokenizer_files(checkpoint, saved, base, options, needs_tokenizer)
    tokenizer = {"config.json": base["config.json"], **tokenizer} if tokenizer else {}
    return ModelFiles(_in_parts({"model": model, "state": state, "tokenizer": tokenizer}))


def _list_files(checkpoint: Checkpoint) -> FilesByName:
    """Return the files of a local folder or a hub revision, by name."""
    folder = Path(checkpoint.source)
    if not folder.is_absolute() and (checkpoint.revision or not folder.is_dir()):
        return dict(hub.list_files(checkpoint.source, checkpoint.revision))
    try:
        paths = [*folder.iterdir(), *folder.glob("lora_adapter/*"), *folder.glob("additional_chat_templates/*")]
        files = [LocalFile(path, path.relative_to(folder).as_posix()) for path in paths if path.is_file()]
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be read: {error.strerror}.") from None
    return {file.name: file for file in files}


def _lora_settings(checkpoint: Checkpoint) -> FilesByName:
    """Find the LoRA settings that verl saves beside a `huggingface` folder whose weights hold LoRA's factors."""
    folder = Path(checkpoint.source)
    candidates = [folder / _LORA_META]
    if folder.name == "huggingface":
        candidates += [folder.parent / _LORA_META, folder.parent / "lora_adapter" / "adapter_config.json"]
    path = next((path for path in candidates if folder.is_absolute() and path.is_file()), None)
    return {"settings.json": LocalFile(path, path.name)} if path else {}


def small_json(file: StoredFile) -> dict[str, Any]:
    """Return the JSON object in a local or hub file. A download is not kept."""
    with tempfile.TemporaryDirectory() as scratch:
        path = file.path if isinstance(file, LocalFile) else hub.cached_path(file) or hub.download(file, Path(scratch))
        content = read_json(path)
    if not isinstance(content, dict):
        raise CheckpointError(f"Its {file.name} is not a JSON object.")
    return content


def _adapter_files(saved: FilesByName, folder: str) -> FilesByName:
    for name in _ADAPTER_WEIGHTS:
        if folder + name in saved:
            return {"adapter_config.json": saved[f"{folder}adapter_config.json"], name: saved[folder + name]}
    raise CheckpointError(f"It has {folder}adapter_config.json but no adapter_model.safetensors beside it.")


def _base_listing(config_file: StoredFile, options: LoadOptions) -> FilesByName:
    """Return the files of the base model that the adapter with this config applies to."""
    config = small_json(config_file)
    try:
        listing = _named_base(config, options)
        if "adapter_config.json" in listing and not (options.base and _layouts(listing)):
            raise CheckpointError("It is itself an adapter; merge it first.")
    except (CheckpointError, InputError) as error:
        raise CheckpointError(f"The adapter's base model is not usable: {error} Name it with --base.") from error
    return listing


def _named_base(config: Mapping[str, Any], options: LoadOptions) -> FilesByName:
    """Return the files of the model that `--base` names, or else the one that the adapter's config names."""
    name = options.base or config.get("base_model_name_or_path")
    if not isinstance(name, str) or not name:
        raise CheckpointError("adapter_config.json names none.")
    base = one_checkpoint(name)
    if not options.base and config.get("revision") and not Path(base.source).is_absolute():
        base = replace(base, revision=config["revision"])
    return _list_files(base)


def _original_files(saved: FilesByName, adapter_folder: str, options: LoadOptions, notes: list[str]) -> FilesByName:
    """Return the files of an adapter's base, which show whether the weights beside the adapter have it merged in."""
    config = small_json(saved[f"{adapter_folder}adapter_config.json"])
    try:
        # verl names none: it saves the base itself, with the adapter in a subfolder.
        base = saved if adapter_folder and not config.get("base_model_name_or_path") else _named_base(config, options)
        if "config.json" not in base:
            raise CheckpointError("It has no config.json.")
        if base["config.json"].location != saved["config.json"].location:
            return {
                "config.json": base["config.json"],
                **_weight_files(base, None, [])[0],
                **_code_files(base, options),
            }
    except (CheckpointError, InputError) as error:
        raise CheckpointError(
            "It holds whole weights and an adapter. Only the adapter's base can show whether they have it merged "
            f"in, and that is not usable: {error} {HOW_TO_CHOOSE}"
        ) from error
    notes.append(
        "It holds whole weights and an adapter, which is applied on top of them, as it names no other base. "
        "If those weights already include it, give the original model with --base."
    )
    return {"config.json": saved["config.json"]}


def _layouts(listing: FilesByName) -> dict[str, list[str]]:
    """Return the names of the weight files for each layout that is present, such as `safetensors-sharded`."""
    present = {}
    for kind, single in _SINGLE_FILES.items():
        stem = re.escape(single.removesuffix(f".{kind}"))
        shards = sorted(name for name in listing if re.fullmatch(rf"{stem}.*-\d+-of-\d+\.{kind}", name))
        present[kind] = [single] if single in listing else []
        present[f"{kind}-sharded"] = [index, *shards] if (index := f"{single}.index.json") in listing else shards
    # An index with no shards beside it is a leftover, unless it is all there is to go by.
    usable = {layout: names for layout, names in present.items() if names and names[-1].endswith(_WEIGHT_SUFFIXES)}
    return usable or {layout: names for layout, names in present.items() if names}


def _weight_files(listing: FilesByName, wanted: str | None, notes: list[str]) -> tuple[FilesByName, FilesByName]:
    """Return the weight files to load, and any shards beside them that must hold the same weights."""
    layouts = _layouts(listing)
    if not layouts:
        raise CheckpointError("It has a config but no weights (model.safetensors, pytorch_model.bin or their shards).")
    if wanted and wanted not in layouts:
        raise CheckpointError(f"It has no {wanted} weights, only {join_and(list(layouts))}.")
    layout = wanted or next(iter(layouts))
    sharded = next((name for name in layouts if name.endswith("sharded")), None)
    beside: list[str] = []
    if sharded and not wanted and layout != sharded:
        single = listing[layouts[layout][0]]
        if isinstance(single, HubFile) and published_series_of(single.repo).prefers_shards:
            notes.append(f"Its shards are loaded, because this family has stale copies of {single.name} beside them.")
            layout = sharded
        else:
            beside = [name for name in layouts[sharded] if name.endswith(_WEIGHT_SUFFIXES)]
            # Shards that make no whole set still show that other weights were saved here.
            with suppress(CheckpointError):
                beside = _complete_shards(listing, layouts[sharded])
    names = _complete_shards(listing, layouts[layout]) if layout.endswith("sharded") else layouts[layout]
    return {name: listing[name] for name in names}, {name: listing[name] for name in beside}


def _complete_shards(listing: FilesByName, names: list[str]) -> list[str]:
    """Return the names of one whole set of shards and its index, or raise `CheckpointError` if there is none."""
    index = [name for name in names if name.endswith(".index.json")]
    shards = names[len(index) :]
    whole_set = {int(name.rpartition("-of-")[2].partition(".")[0]) for name in shards} == {len(shards)}
    if whole_set and (index or shards[0].endswith(".safetensors")):
        return names
    if not index:
        raise CheckpointError(f"It has the shards {join_and(shards)} but no index of them.")
    shards = sorted(set(map(str, small_json(listing[index[0]]).get("weight_map", {}).values())))
    if missing := [name for name in shards if name not in listing]:
        raise CheckpointError(f"Its index names {join_and(missing)}, which it does not have.")
    return [*index, *shards]


def _matching(listing: FilesByName, *patterns: re.Pattern[str]) -> FilesByName:
    return {name: file for pattern in patterns for name, file in listing.items() if pattern.fullmatch(name)}


def _code_files(listing: FilesByName, options: LoadOptions) -> FilesByName:
    return _matching(listing, _CODE) if options.trust_remote_code else {}


def _tokenizer_files(
    checkpoint: Checkpoint, saved: FilesByName, base: FilesByName, options: LoadOptions, is_needed: bool
) -> FilesByName:
    """Return the files of the first tokenizer found, starting with `--tokenizer` or the checkpoint's own."""

    def candidates() -> Iterable[FilesByName]:
        if options.tokenizer:
            folder = Path(options.tokenizer).expanduser()
            yield _list_files(
                Checkpoint(str(folder.resolve())) if folder.is_dir() else one_checkpoint(options.tokenizer)
            )
            return
        yield saved
        # A Trainer that was given no tokenizer saves none in its checkpoints; users save one beside them.
        if Path(checkpoint.source).is_absolute() and checkpoint.step is not None:
            yield _list_files(Checkpoint(str(Path(checkpoint.source).parent)))
        yield base
        if checkpoint.revision:
            yield _list_files(Checkpoint(checkpoint.source))

    for listing in candidates():
        # Without a vocabulary, transformers builds an empty tokenizer and says nothing.
        if _matching(listing, _VOCABULARY):
            return _matching(listing, _VOCABULARY, _TOKENIZER_SETTINGS) | _code_files(listing, options)
    if options.tokenizer:
        raise CheckpointError(f"{options.tokenizer} has no tokenizer files.")
    if is_needed:
        raise CheckpointError("It has no tokenizer files. Name a model or folder that has them with --tokenizer.")
    return {}
