"""Which files make up a checkpoint: one set of weights, its config, a tokenizer and perhaps an adapter."""

import re
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from phasetrace.checkpoints import hub
from phasetrace.checkpoints.file_digests import HubFile, LocalFile, StoredFile
from phasetrace.checkpoints.load_options import LAYOUTS, LoadOptions
from phasetrace.checkpoints.published_series import published_series_of
from phasetrace.checkpoints.series import one_checkpoint
from phasetrace.checkpoints.sharded import how_to_merge
from phasetrace.console import listed
from phasetrace.errors import CheckpointError, InputError
from phasetrace.runs.records import Checkpoint, Weights, digest
from phasetrace.runs.storage.atomic_files import read_json

HOW_TO_CHOOSE = (
    "Name the weights that the adapter applies to with --base, which may be this folder. "
    "To measure the whole weights alone, move the adapter out of the folder."
)

Listing = Mapping[str, StoredFile]

_SINGLE = {"safetensors": "model.safetensors", "bin": "pytorch_model.bin"}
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
    """`files` maps a path under `model/`, `tokenizer/` or `adapter/` to its content, and nothing else is loaded.

    Two more folders hold what the weights are checked against. `shards/` has those that lie beside a single file.
    `original/` has the base of an adapter that lies beside whole weights, or only a config if it names no other base.
    `lora/` has the settings of LoRA's factors, where the whole weights hold those.
    `corrected` gives another fingerprint, where results are stored from a load that dropped some of the tensors.
    """

    files: dict[str, StoredFile]
    notes: list[str] = field(default_factory=list)
    corrected: bool = False

    @property
    def adapted(self) -> bool:
        return any(path.startswith("adapter/") for path in self.files)

    def without_weights(self) -> "ModelFiles":
        kept = {path: file for path, file in self.files.items() if not path.endswith(_WEIGHT_SUFFIXES)}
        return replace(self, files=kept)

    def hub_files(self) -> list[HubFile]:
        return list({file.digest: file for file in self.files.values() if isinstance(file, HubFile)}.values())

    def weights(self) -> Weights:
        """Reads every local file whose digest is not remembered."""
        digests = {path: file.digest for path, file in self.files.items()}
        part = "adapter/" if self.adapted else "model/"
        own = {
            path.removeprefix(part): value
            for path, value in digests.items()
            if path.startswith(part) and path.endswith(_WEIGHT_SUFFIXES)
        }
        return Weights(digest([digests] if self.corrected else digests), own, self.adapted, self.notes)


def locate(checkpoint: Checkpoint, options: LoadOptions) -> ModelFiles:
    """Downloads no weights, and at most a small JSON file."""
    own = _listing(checkpoint)
    notes: list[str] = []
    adapter_folder = next((at for at in ("", "lora_adapter/") if f"{at}adapter_config.json" in own), None)
    base, adapter, original = own, {}, {}
    if adapter_folder is not None:
        adapter = _adapter(own, adapter_folder)
        if options.base or not _layouts(own):
            try:
                base = _base_listing(adapter["adapter_config.json"], options)
            except CheckpointError:
                # verl's `hf_model` holds the base and the adapter in one.
                whole = replace(checkpoint, source=str(Path(checkpoint.source) / "huggingface"))
                if options.base or not (Path(whole.source).is_dir() and _layouts(_listing(whole))):
                    raise
                return locate(whole, options)
        elif "config.json" in own:
            original = _original(own, adapter_folder, options, notes)
    if not _layouts(base) and (advice := how_to_merge(Path(checkpoint.source))):
        raise CheckpointError(advice)
    if "config.json" not in base:
        raise CheckpointError("It has no config.json, so it is not a Hugging Face model.")
    weights, shards = _weights(base, options.weights, notes)
    model = {"config.json": base["config.json"], **weights, **_code(base, options)}
    # Many chat models declare the token that ends a turn only here.
    model |= _matching({**base, **own}, [_GENERATION])
    tokenizer = {"config.json": base["config.json"], **_tokenizer(checkpoint, own, base, options)}
    parts = {"model": model, "tokenizer": tokenizer, "adapter": adapter, "shards": shards, "original": original}
    parts["lora"] = {} if adapter else _lora_settings(checkpoint)
    return ModelFiles({f"{part}/{name}": file for part, files in parts.items() for name, file in files.items()}, notes)


def _listing(checkpoint: Checkpoint) -> Listing:
    folder = Path(checkpoint.source)
    if not folder.is_absolute() and (checkpoint.revision or not folder.is_dir()):
        return hub.list_files(checkpoint.source, checkpoint.revision)
    try:
        paths = [*folder.iterdir(), *folder.glob("lora_adapter/*"), *folder.glob("additional_chat_templates/*")]
        files = [LocalFile(path, path.relative_to(folder).as_posix()) for path in paths if path.is_file()]
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be read: {error.strerror}.") from None
    return {file.name: file for file in files}


def _lora_settings(checkpoint: Checkpoint) -> dict[str, StoredFile]:
    """verl saves them beside its `huggingface` folder, whose weights then hold LoRA's factors."""
    folder = Path(checkpoint.source)
    places = [folder / _LORA_META]
    if folder.name == "huggingface":
        places += [folder.parent / _LORA_META, folder.parent / "lora_adapter" / "adapter_config.json"]
    found = next((path for path in places if folder.is_absolute() and path.is_file()), None)
    return {"settings.json": LocalFile(found, found.name)} if found else {}


def small_json(file: StoredFile) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        path = file.path if isinstance(file, LocalFile) else hub.cached_path(file) or hub.download(file, Path(scratch))
        content = read_json(path)
    if not isinstance(content, dict):
        raise CheckpointError(f"Its {file.name} is not a JSON object.")
    return content


def _adapter(own: Listing, folder: str) -> dict[str, StoredFile]:
    for name in _ADAPTER_WEIGHTS:
        if folder + name in own:
            return {"adapter_config.json": own[f"{folder}adapter_config.json"], name: own[folder + name]}
    raise CheckpointError(f"It has {folder}adapter_config.json but no adapter_model.safetensors beside it.")


def _base_listing(config_file: StoredFile, options: LoadOptions) -> Listing:
    config = small_json(config_file)
    try:
        listing = _named_base(config, options)
        if "adapter_config.json" in listing and not (options.base and _layouts(listing)):
            raise CheckpointError("It is itself an adapter; merge it first.")
    except (CheckpointError, InputError) as error:
        raise CheckpointError(f"The adapter's base model is not usable: {error} Name it with --base.") from error
    return listing


def _named_base(config: Mapping[str, Any], options: LoadOptions) -> Listing:
    name = options.base or config.get("base_model_name_or_path")
    if not isinstance(name, str) or not name:
        raise CheckpointError("adapter_config.json names none.")
    base = one_checkpoint(name)
    if not options.base and config.get("revision") and not Path(base.source).is_absolute():
        base = replace(base, revision=config["revision"])
    return _listing(base)


def _original(own: Listing, adapter_folder: str, options: LoadOptions, notes: list[str]) -> dict[str, StoredFile]:
    """The base that an adapter names, which shows whether the whole weights beside it have it merged in."""
    config = small_json(own[f"{adapter_folder}adapter_config.json"])
    try:
        # verl names none: it saves the base itself, with the adapter in a subfolder.
        base = own if adapter_folder and not config.get("base_model_name_or_path") else _named_base(config, options)
        if "config.json" not in base:
            raise CheckpointError("It has no config.json.")
        if base["config.json"].place != own["config.json"].place:
            return {"config.json": base["config.json"], **_weights(base, None, [])[0], **_code(base, options)}
    except (CheckpointError, InputError) as error:
        raise CheckpointError(
            "It holds whole weights and an adapter. Only the adapter's base can show whether they have it merged "
            f"in, and that is not usable: {error} {HOW_TO_CHOOSE}"
        ) from error
    notes.append(
        "It holds whole weights and an adapter, which is applied on top of them, as it names no other base. "
        "If those weights already include it, give the original model with --base."
    )
    return {"config.json": own["config.json"]}


def _layouts(listing: Listing) -> dict[str, list[str]]:
    """The weight files present, by layout."""
    found = {}
    for kind, single in _SINGLE.items():
        stem = re.escape(single.removesuffix(f".{kind}"))
        shards = sorted(name for name in listing if re.fullmatch(rf"{stem}.*-\d+-of-\d+\.{kind}", name))
        found[kind] = [single] * (single in listing)
        found[f"{kind}-sharded"] = [name for name in [f"{single}.index.json"] if name in listing] + shards
    # An index with no shards beside it is a leftover, unless it is all there is to go by.
    usable = {layout: found[layout] for layout in LAYOUTS if len(found[layout]) > layout.endswith("sharded")}
    return usable or {layout: names for layout, names in found.items() if names}


def _weights(
    listing: Listing, wanted: str | None, notes: list[str]
) -> tuple[dict[str, StoredFile], dict[str, StoredFile]]:
    """The files to load, and the shards beside them that must hold the same weights."""
    layouts = _layouts(listing)
    if not layouts:
        raise CheckpointError("It has a config but no weights (model.safetensors, pytorch_model.bin or their shards).")
    if wanted and wanted not in layouts:
        raise CheckpointError(f"It has no {wanted} weights, only {listed(list(layouts))}.")
    layout = wanted or next(iter(layouts))
    sharded = next((one for one in layouts if one.endswith("sharded")), None)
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
                beside = _shards(listing, layouts[sharded])
    names = _shards(listing, layouts[layout]) if layout.endswith("sharded") else layouts[layout]
    return {name: listing[name] for name in names}, {name: listing[name] for name in beside}


def _shards(listing: Listing, names: list[str]) -> list[str]:
    index = [name for name in names if name.endswith(".index.json")]
    shards = names[len(index) :]
    whole_set = {int(name.rpartition("-of-")[2].partition(".")[0]) for name in shards} == {len(shards)}
    if whole_set and (index or shards[0].endswith(".safetensors")):
        return names
    if not index:
        raise CheckpointError(f"It has the shards {listed(shards)} but no index of them.")
    shards = sorted(set(map(str, small_json(listing[index[0]]).get("weight_map", {}).values())))
    if missing := [name for name in shards if name not in listing]:
        raise CheckpointError(f"Its index names {listed(missing)}, which it does not have.")
    return [*index, *shards]


def _matching(listing: Listing, patterns: Iterable[re.Pattern[str]]) -> dict[str, StoredFile]:
    return {name: file for pattern in patterns for name, file in listing.items() if pattern.fullmatch(name)}


def _code(listing: Listing, options: LoadOptions) -> dict[str, StoredFile]:
    return _matching(listing, [_CODE] * options.trust_remote_code)


def _tokenizer(checkpoint: Checkpoint, own: Listing, base: Listing, options: LoadOptions) -> dict[str, StoredFile]:
    def candidates() -> Iterable[Listing]:
        if options.tokenizer:
            folder = Path(options.tokenizer).expanduser()
            yield _listing(Checkpoint(str(folder.resolve())) if folder.is_dir() else one_checkpoint(options.tokenizer))
            return
        yield own
        # A Trainer that was given no tokenizer saves none in its checkpoints; users save one beside them.
        if Path(checkpoint.source).is_absolute() and checkpoint.step is not None:
            yield _listing(Checkpoint(str(Path(checkpoint.source).parent)))
        yield base
        if checkpoint.revision:
            yield _listing(Checkpoint(checkpoint.source))

    for listing in candidates():
        # Without a vocabulary, transformers builds an empty tokenizer and says nothing.
        if _matching(listing, [_VOCABULARY]):
            return _matching(listing, [_VOCABULARY, _TOKENIZER_SETTINGS]) | _code(listing, options)
    if options.tokenizer:
        raise CheckpointError(f"{options.tokenizer} has no tokenizer files.")
    raise CheckpointError("It has no tokenizer files. Name a model or folder that has them with --tokenizer.")
