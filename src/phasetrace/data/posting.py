"""A JSON request to a web service, tried again while the fault may pass."""

import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import urlsplit

from phasetrace.errors import InputError, PhasetraceError, first_line

RETRY_SECONDS = (1.0, 4.0, 15.0, 60.0)
_LONGEST_PAUSE = 300
_MOST_BYTES = 2**28


class Refused(Exception):
    """The service has answered that the request is wrong, so that sending it again is no use."""

    def __init__(self, status: int, reply: Any) -> None:
        super().__init__(status)
        self.status, self.reply = status, reply


def public_address(url: str) -> str:
    """Without a key, or any other secret that a URL can hold."""
    parts = urlsplit(url)
    return parts.netloc.rpartition("@")[2] + parts.path


def post_json(
    url: str,
    body: Any,
    who: str,
    *,
    key: str | None = None,
    timeout: float = 120,
    busy: Collection[int] = (408, 429),
    before_each: Callable[[], None] = lambda: None,
    patient: bool = True,
) -> Any:
    """The reply, or None if it is not JSON. A status of 500 or more, or in `busy`, is a passing fault.

    With no `body`, the request is a GET. One that is not `patient` is tried only twice.
    """
    content = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, content, {"Content-Type": "application/json"})
    if key:
        if not (key.strip().isascii() and key.strip().isprintable()):
            # The library's own error would quote it.
            raise InputError(f"{who} cannot be sent this key, which holds a line break or other odd characters.")
        request.add_unredirected_header("Authorization", f"Bearer {key.strip()}")
    pauses = list(RETRY_SECONDS if patient else RETRY_SECONDS[:1])
    while True:
        before_each()
        asked = ""
        try:
            with urllib.request.urlopen(request, timeout=timeout) as response:
                return _reply(response)
        except urllib.error.HTTPError as error:
            with error:
                if error.code < 500 and error.code not in busy:
                    raise Refused(error.code, _reply(error)) from None
            fault, asked = first_line(error), error.headers.get("Retry-After", "")
        except (OSError, http.client.HTTPException) as error:
            fault = first_line(error)
        if not pauses:
            raise PhasetraceError(f"{who} does not answer: {fault}.")
        time.sleep(max(pauses.pop(0), min(int(asked[:9]), _LONGEST_PAUSE) if asked.isdecimal() else 0))


def _reply(response: Any) -> Any:
    content = response.read(_MOST_BYTES)
    if len(content) < _MOST_BYTES and getattr(response, "length", None):
        raise http.client.IncompleteRead(content)
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None
