"""Every call to the Hugging Face hub, with retries for what is transient."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, RepoFile, errors, hf_hub_download, try_to_load_from_cache
from tqdm.auto import tqdm

from phasetrace.checkpoints.file_digests import HubFile, sha256_of
from phasetrace.console import log
from phasetrace.errors import CheckpointError, first_line, is_disk_full, warn

RETRY_SECONDS: tuple[float, ...] = (1, 4, 15, 40)
# The hub counts requests in windows of five minutes. Many workers on one account may use up several.
_WINDOW_SECONDS, _WINDOWS = 300, 4
_UNREACHABLE = "could not be fetched"
_TRANSIENT_STATUS = (408, 425, 429, 500, 502, 503, 504)

T = TypeVar("T")


class NotOnHubError(CheckpointError):
    """The hub answered that it has no such repository or revision, or will not give it."""


class HubUnreachableError(CheckpointError):
    """The hub did not answer."""


def list_revisions(repo: str) -> list[str]:
    refs = _patiently(f"The revisions of {repo}", lambda: HfApi().list_repo_refs(repo))
    return list(dict.fromkeys(ref.name for ref in [*refs.branches, *refs.tags]))


def list_files(repo: str, revision: str | None) -> dict[str, HubFile]:
    """The files at the commit that `revision` names now, from metadata alone; from the cache if the hub is away."""
    address = f"{repo}@{revision}" if revision else repo
    cached = _cached_files(repo, revision)
    try:
        return _patiently(address, lambda: _listed_files(repo, revision), retry=not cached)
    except HubUnreachableError:
        if not cached:
            raise
        warn(f"The hub cannot be reached, so {address} comes from the local cache.")
        return cached


def cached_path(file: HubFile) -> Path | None:
    found = try_to_load_from_cache(file.repo, file.name, revision=file.commit)
    return Path(found) if isinstance(found, str) else None


def download(file: HubFile, cache: Path | None = None) -> Path:
    """Fetch into the cache folder given, or else the user's own."""

    def fetch() -> Path:
        options: dict[str, Any] = {"cache_dir": cache, "tqdm_class": _NoBar}
        path = Path(hf_hub_download(file.repo, file.name, revision=file.commit, **options))
        if cache is None and file.name.endswith("config.json"):
            # Asking by name makes the cache note which commit that is, so that it can be found offline.
            hf_hub_download(file.repo, file.name, revision=file.revision, **options)
        if len(file.digest) == 64 and sha256_of(path) != file.digest:
            path.resolve().unlink()
            path.unlink(missing_ok=True)
            raise ConnectionError("the download does not match the hub's checksum")
        return path

    return _patiently(f"{file.name} of {file.repo}", fetch)


class _NoBar(tqdm):  # type: ignore[misc]
    """Downloads run behind the measuring, whose progress line they would overwrite."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})


def _listed_files(repo: str, revision: str | None) -> dict[str, HubFile]:
    api = HfApi()
    info = api.model_info(repo, revision=revision, files_metadata=True)
    assert info.sha is not None
    listed: list[tuple[str, Any]] = [(file.rfilename, file) for file in info.siblings or []]
    if any(file.size is None for _, file in listed):
        # Some mirrors leave sizes and digests out of this answer, and list files only under a branch's name. Should
        # the branch move meanwhile, the weights fail their checksum.
        tree = api.list_repo_tree(repo, revision=revision, recursive=True)
        listed = [(file.path, file) for file in tree if isinstance(file, RepoFile)]
    return {
        name: HubFile(name, file.size, file.lfs.sha256 if file.lfs else file.blob_id, repo, info.sha, revision)
        for name, file in listed
    }


def _cached_files(repo: str, revision: str | None) -> dict[str, HubFile]:
    for marker in ("config.json", "adapter_config.json"):
        if isinstance(found := try_to_load_from_cache(repo, marker, revision=revision), str):
            snapshot = Path(found).parent
            paths = {path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*") if path.is_file()}
            # The cache names each blob by the hub's digest, so fingerprints stay what they are online.
            return {
                name: HubFile(name, path.stat().st_size, _blob_digest(path), repo, snapshot.name, revision)
                for name, path in paths.items()
            }
    return {}


def _blob_digest(path: Path) -> str:
    return path.readlink().name if path.is_symlink() else sha256_of(path)


def may_pass(reason: str) -> bool:
    """Whether a recorded failure was the hub's, so that another worker may well succeed."""
    return _UNREACHABLE in reason


def _patiently(subject: str, call: Callable[[], T], *, retry: bool = True) -> T:
    waits, patience = list(RETRY_SECONDS) if retry else [], float(_WINDOWS * _WINDOW_SECONDS * retry)
    while True:
        try:
            return call()
        except Exception as error:
            if is_disk_full(error):
                raise
            failure, asked = _explained(subject, error), _seconds_asked(error)
            if not isinstance(failure, HubUnreachableError) or _is_offline(error):
                raise failure from error
            if asked is not None and patience > 0:
                # A sixth of a window at least is counted, so that a limit which never lifts is not asked for ever.
                pause, patience = asked, patience - max(asked, _WINDOW_SECONDS / 6)
            elif asked is None and waits:
                pause = waits.pop(0)
            else:
                raise failure from error
            log.info("%s Trying again in %g s.", failure, pause)
            time.sleep(pause)


def _seconds_asked(error: BaseException | None) -> float | None:
    """Until the hub's rate limit lifts, or None for any other fault. A download wraps the refusal in another error."""
    while error is not None and getattr(response := getattr(error, "response", None), "status_code", None) != 429:
        error = error.__cause__
    if error is None:
        return None
    headers: Any = getattr(response, "headers", {})
    said = [*re.findall(r"\br=0;\s*t=(\d{1,9})", headers.get("RateLimit", "")), headers.get("Retry-After", "")]
    seconds = max((int(one) + 1 for one in said if one.isdecimal()), default=_WINDOW_SECONDS / 5)
    return min(seconds, _WINDOW_SECONDS + 1)


def _is_offline(error: BaseException) -> bool:
    return isinstance(error, errors.OfflineModeIsEnabled) or isinstance(error.__cause__, errors.OfflineModeIsEnabled)


def _explained(subject: str, error: Exception) -> CheckpointError:
    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(f"{subject} is gated. Accept its terms on the hub, then run `hf auth login`.")
    if isinstance(error, errors.RevisionNotFoundError):
        return NotOnHubError(f"{subject}: the hub has no such revision.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return NotOnHubError(
            f"{subject}: no such folder here, and no such model on the hub. If it is private, run `hf auth login`."
        )
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status is not None and status not in _TRANSIENT_STATUS:
        return NotOnHubError(f"{subject}: not found here, and the hub refused it with status {status}.")
    if isinstance(error, PermissionError | NotADirectoryError):
        return CheckpointError(f"{subject} cannot be saved: {error}.")
    return HubUnreachableError(f"{subject} {_UNREACHABLE}: {first_line(error).rstrip('.')}.")
