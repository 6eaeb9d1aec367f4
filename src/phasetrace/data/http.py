"""JSON requests to a web service: each tried again while its fault may pass, and many at a time."""

import base64
import http.client
import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from phasetrace.credentials import public_address, without_logins
from phasetrace.errors import InputError, PhasetraceError, first_line
from phasetrace.machine import in_background

Request = TypeVar("Request")
Reply = TypeVar("Reply")

RETRY_SECONDS = (1.0, 4.0, 15.0, 60.0)
_LONGEST_PAUSE = 300
_MOST_BYTES = 2**24
_PROXY_FAULT = re.compile(r"bad gateway|gateway time-?out|unavailable|server error|upstream|try again", re.IGNORECASE)


class Refused(Exception):
    """The service has answered that the request is wrong, so that sending it again is no use."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason


def split_url(url: str, whose: str) -> SplitResult:
    """No message quotes the URL, which may hold a password."""
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not (is_sound and re.fullmatch("[!-~]+", url)) or parts.fragment or "@" in parts.path + parts.query:
        raise InputError(
            f"{whose} URL is like https://host:8000/v1. In a password, write /, ? and # as %2F, %3F and %23."
        )
    return parts


def error_in(reply: Any) -> str | None:
    """What is wrong with a reply that came with status 200, if it says so itself or is empty."""
    if reply in ("", None, {}, []):
        return "an empty reply"
    if isinstance(reply, str):
        if from_proxy := _PROXY_FAULT.search(reply[:2000]):
            return f"a page that says {from_proxy[0]}"
        return "a reply that is cut short" if reply.startswith("{") else None
    is_error = isinstance(reply, dict) and (reply.get("error") or reply.get("object") == "error")
    return _reason_in(reply) if is_error else None


def post_json(
    url: str,
    body: Any,
    who: str,
    *,
    key: str | None = None,
    timeout: float = 120,
    busy: Collection[int] = (408, 429),
    fault_in: Callable[[Any], str | None] = error_in,
    before_each: Callable[[], None] = lambda: None,
    patient: bool = True,
) -> Any:
    """The reply, as text if it is not JSON. With no `body`, the request is a GET.

    A status of 500 or more, one in `busy`, and what `fault_in` finds in a reply are passing faults. It may also
    raise `Refused`. A request that is not `patient` is tried only twice.
    """
    request, secrets = _request(url, body, who, (key or "").strip())

    def public(text: str) -> str:
        """A service may quote the request in its reason, which is shown and stored."""
        for secret in secrets:
            text = text.replace(secret, "[hidden]")
        return " ".join(without_logins(text).split())[:300].rstrip(".")

    # A cluster's proxy cannot reach a server on this machine.
    is_local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
    open_url: Any = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open if is_local else urllib.request.urlopen
    )
    pauses = list(RETRY_SECONDS if patient else RETRY_SECONDS[:1])
    while True:
        before_each()
        asked = ""
        try:
            with open_url(request, timeout=timeout) as response:
                if (fault := fault_in(reply := _reply(response))) is None:
                    return reply
        except urllib.error.HTTPError as error:
            reason, asked = _reason_of(error), error.headers.get("Retry-After", "")
            if error.code < 500 and error.code not in busy:
                raise Refused(error.code, public(reason)) from None
            fault = f"status {error.code}, {reason}"
        except Refused as refusal:
            raise Refused(refusal.status, public(refusal.reason)) from None
        except (OSError, http.client.HTTPException) as error:
            fault = first_line(error)
        if not pauses:
            raise PhasetraceError(f"{who} does not answer: {public(fault)}.")
        time.sleep(max(pauses.pop(0), min(int(asked[:9]), _LONGEST_PAUSE) if asked.isdecimal() else 0))


def as_they_arrive(
    ask: Callable[[Request], Reply], requests: Sequence[Request], at_once: int
) -> Iterator[dict[int, Reply]]:
    """Replies by the places of their requests, a few at a time. Ctrl-C does not wait for those under way.

    After a failure nothing more is asked, but what is under way may still arrive before it is raised.
    """
    waiting, running, failure = list(reversed(range(len(requests)))), dict[Future[Reply], int](), None
    while running or (waiting and not failure):
        while waiting and not failure and len(running) < at_once:
            at = waiting.pop()
            running[in_background(partial(ask, requests[at]))] = at
        # With no timeout, Windows would not let Ctrl-C through.
        done = {one: running.pop(one) for one in wait(running, 0.5, FIRST_COMPLETED).done}
        failure = failure or next(filter(None, (one.exception() for one in done)), None)
        yield {at: one.result() for one, at in done.items() if not one.exception()}
    if failure:
        raise failure


def _request(url: str, body: Any, who: str, key: str) -> tuple[urllib.request.Request, list[str]]:
    """The request, and the secrets that it holds, longest first."""
    parts, content = urlsplit(url), None if body is None else json.dumps(body).encode()
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(
        parts._replace(netloc=host).geturl(), content, {"Content-Type": "application/json"}
    )
    if not (key.isascii() and key.isprintable()):
        # The library's own error would quote it.
        raise InputError(f"{who} cannot be sent this key, which holds a line break or other odd characters.")
    basic = base64.b64encode(unquote(login if ":" in login else f"{login}:").encode()).decode() * bool(login)
    if key or basic:
        request.add_unredirected_header("Authorization", f"Bearer {key}" if key else f"Basic {basic}")
    in_path = set(parts.path.split("/")) - set(public_address(url).split("/"))
    in_query = (pair.rpartition("=")[2] for pair in parts.query.split("&"))
    secrets = {
        key,
        basic,
        parts.password or parts.username or "",
        *(one for one in (*in_path, *in_query) if len(one) > 3),
    }
    return request, sorted(filter(None, secrets | set(map(unquote, secrets))), key=len, reverse=True)


def _reply(response: Any) -> Any:
    content = response.read(_MOST_BYTES)
    if len(content) < _MOST_BYTES and getattr(response, "length", None):
        raise http.client.IncompleteRead(content)
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return content.decode(errors="replace").strip()


def _reason_of(error: urllib.error.HTTPError) -> str:
    try:
        with error:
            reason = _reason_in(_reply(error))
    except (OSError, http.client.HTTPException):
        reason = ""
    return reason if reason and not reason.startswith("<") else str(error.reason)


def _reason_in(reply: Any) -> str:
    while isinstance(reply, dict) and (inner := reply.get("error") or reply.get("message") or reply.get("detail")):
        reply = inner
    return str(reply or "")
