"""Save a server's replies as they arrive, so that a command which is run again asks only for the rest."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from phasetrace.console import log
from phasetrace.data.http import map_concurrently
from phasetrace.runs.storage.response_cache import ResponseCache


def fill_cache(cache: ResponseCache, requests: Mapping[str, Any], send: Callable[..., Any], jobs: int) -> Iterator[int]:
    """Send each request whose key is not in `cache`, and store its reply there. Yield the count of replies so far."""
    missing = [key for key in requests if cache.get(key) is None]
    if done := len(requests) - len(missing):
        log.info("  %s of %s replies are kept from before.", f"{done:,}", f"{len(requests):,}")
    for replies in map_concurrently(send, [requests[key] for key in missing], jobs):
        cache.put_all({missing[index]: reply for index, reply in replies.items()})
        yield (done := done + len(replies))
