"""List and download files on the Hugging Face hub, retrying after transient errors and rate limits."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, RepoFile, errors, hf_hub_download, try_to_load_from_cache
from tenacity import Retrying, retry_if_exception
from tqdm.auto import tqdm

from phasetrace.checkpoints.file_digests import HubFile, sha256_of
from phasetrace.console import log
from phasetrace.errors import CheckpointError, first_line, is_disk_full, warn

RETRY_SECONDS: tuple[float, ...] = (1, 4, 15, 40)
# The hub counts requests in windows of five minutes. Many workers on one account may use up several.
_WINDOW_SECONDS = 300
_MAX_WAIT, _MAX_RETRIES = 4 * _WINDOW_SECONDS, 28
_UNREACHABLE = "could not be fetched"
_TRANSIENT_STATUS = (408, 425, 429, 500, 502, 503, 504)

T = TypeVar("T")


class NotOnHubError(CheckpointError):
    """The hub answered that the repository or revision does not exist, or that it will not serve it."""


class HubUnreachableError(CheckpointError):
    """The hub did not answer, or answered with an error that may be transient."""


def list_revisions(repo: str) -> list[str]:
    """Return the names of a repository's branches and tags."""
    refs = _with_retries(f"The revisions of {repo}", lambda: HfApi().list_repo_refs(repo))
    return list(dict.fromkeys(ref.name for ref in [*refs.branches, *refs.tags]))


def list_files(repo: str, revision: str | None) -> dict[str, HubFile]:
    """Return the files of a revision by name, without downloading any.

    If the hub cannot be reached, they are listed from the user's cache, with a warning.
    """
    address = f"{repo}@{revision}" if revision else repo
    cached = _cached_files(repo, revision)
    try:
        return _with_retries(address, lambda: _request_files(repo, revision), retry=not cached)
    except HubUnreachableError:
        if not cached:
            raise
        warn(f"The hub cannot be reached, so {address} comes from the local cache.")
        return cached


def cached_path(file: HubFile) -> Path | None:
    """Return the file's path in the user's Hugging Face cache, or None if it is not there."""
    cached_file = try_to_load_from_cache(file.repo, file.name, revision=file.commit)
    return Path(cached_file) if isinstance(cached_file, str) else None


def download(file: HubFile, cache: Path | None = None) -> Path:
    """Download a file into the folder `cache`, or else the user's cache, check its checksum, and return its path."""

    def fetch() -> Path:
        options: dict[str, Any] = {"cache_dir": cache, "tqdm_class": _HiddenProgressBar}
        path = Path(hf_hub_download(file.repo, file.name, revision=file.commit, **options))
        if cache is None and file.name.endswith("config.json"):
            # Asking by name makes the cache note which commit that is, so that it can be found offline.
            hf_hub_download(file.repo, file.name, revision=file.revision, **options)
        if len(file.digest) == 64 and sha256_of(path) != file.digest:
            path.resolve().unlink()
            path.unlink(missing_ok=True)
            raise ConnectionError("the download does not match the hub's checksum")
        return path

    return _with_retries(f"{file.name} of {file.repo}", fetch)


class _HiddenProgressBar(tqdm):  # type: ignore[misc]
    """Downloads run in the background, and their bars would overwrite the sweep's progress line."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})


def _request_files(repo: str, revision: str | None) -> dict[str, HubFile]:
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
    """List a revision's files from the user's cache. The result is empty if its config is not there."""
    for marker in ("config.json", "adapter_config.json"):
        if isinstance(cached_file := try_to_load_from_cache(repo, marker, revision=revision), str):
            snapshot = Path(cached_file).parent
            paths = {path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*") if path.is_file()}
            # The cache names each blob by the hub's digest, so fingerprints stay what they are online.
            return {
                name: HubFile(name, path.stat().st_size, _blob_digest(path), repo, snapshot.name, revision)
                for name, path in paths.items()
            }
    return {}


def _blob_digest(path: Path) -> str:
    return path.readlink().name if path.is_symlink() else sha256_of(path)


def is_hub_outage(failure: str) -> bool:
    """Return whether a checkpoint's stored failure message is a `HubUnreachableError`'s, so that a retry may succeed.

    Workers share failures through run.json, which keeps an error's text and not its type.
    """
    return _UNREACHABLE in failure


def _with_retries(subject: str, call: Callable[[], T], *, retry: bool = True) -> T:
    """Call the hub, and raise its errors as `CheckpointError`s whose messages start with `subject`.

    A rate limit is waited out for as long as the hub asks, and uses up none of the pauses for other errors.
    """
    pauses = iter(RETRY_SECONDS if retry else ())

    def next_pause(state: Any) -> float:
        return (retry and _rate_limit_seconds(state.outcome.exception())) or next(pauses, math.inf)

    def should_stop(state: Any) -> bool:
        return math.isinf(state.upcoming_sleep) or state.idle_for >= _MAX_WAIT or state.attempt_number > _MAX_RETRIES

    def log_retry(state: Any) -> None:
        log.info("%s Trying again in %g s.", _user_error(subject, state.outcome.exception()), state.upcoming_sleep)

    transient = retry_if_exception(_is_transient)
    try:
        return Retrying(retry=transient, wait=next_pause, stop=should_stop, before_sleep=log_retry, reraise=True)(call)
    except Exception as error:
        if is_disk_full(error):
            raise
        raise _user_error(subject, error) from error


def _rate_limit_seconds(error: BaseException) -> float | None:
    """Return the seconds until the hub's rate limit lifts, or None if the error is not a rate limit."""
    responses: list[Any] = [getattr(cause, "response", None) for cause in _causes(error)]
    headers = next((reply.headers for reply in responses if getattr(reply, "status_code", None) == 429), None)
    if headers is None:
        return None
    stated = [*re.findall(r"\br=0;\s*t=(\d{1,9})", headers.get("RateLimit", "")), headers.get("Retry-After", "")]
    seconds = max((int(text) + 1 for text in stated if text.isdecimal()), default=_WINDOW_SECONDS / 5)
    return min(seconds, _WINDOW_SECONDS + 1)


def _is_transient(error: BaseException) -> bool:
    is_offline = any(isinstance(cause, errors.OfflineModeIsEnabled) for cause in _causes(error))
    is_outage = isinstance(error, Exception) and isinstance(_user_error("", error), HubUnreachableError)
    return is_outage and not is_offline and not is_disk_full(error)


def _causes(error: BaseException | None) -> list[BaseException]:
    """Return the error and those that it was raised from. A download wraps the hub's answer in another error."""
    return [] if error is None else [error, *_causes(error.__cause__)]


def _user_error(subject: str, error: Exception) -> CheckpointError:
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
