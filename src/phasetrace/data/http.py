"""Send JSON requests to a web service, with retries, several at a time, and with no secret in any message."""

import base64
import http.client
import json
import re
import urllib.error
import urllib.request
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from phasetrace.credentials import public_address, without_logins
from phasetrace.errors import InputError, PhasetraceError, first_line
from phasetrace.machine import run_in_background

Request = TypeVar("Request")
Reply = TypeVar("Reply")

RETRY_SECONDS = (1.0, 4.0, 15.0, 60.0)
_MAX_RETRY_AFTER = 300
_MAX_REPLY_BYTES = 2**24
_PROXY_ERROR = re.compile(r"bad gateway|gateway time-?out|unavailable|server error|upstream|try again", re.IGNORECASE)


class RequestRefusedError(Exception):
    """The service answered that the request is wrong, so sending it again would not help."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason


class ServiceUnavailableError(PhasetraceError):
    """A request failed in a way that may be transient. `retry_after` is the seconds that the service asked to wait."""

    retry_after = 0


def split_url(url: str, whose: str) -> SplitResult:
    """Return the parts of an HTTP URL, or raise `InputError`, whose message starts with `whose`.

    The message does not quote the URL, which may hold a password.
    """
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and re.fullmatch("[!-~]+", url)) or parts.fragment or "@" in parts.path + parts.query:
        raise InputError(
            f"{whose} URL is like https://host:8000/v1. In a password, write /, ? and # as %2F, %3F and %23."
        )
    return parts


def error_in(reply: Any) -> str | None:
    """Return what is wrong with a reply of status 200 that is empty or reports an error, or else None."""
    if reply in ("", None, {}, []):
        return "an empty reply"
    if isinstance(reply, str):
        if from_proxy := _PROXY_ERROR.search(reply[:2000]):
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
    """Send `body` as JSON, or a GET if it is None, and return the parsed reply, or its text if it is not JSON.

    Transient failures are retried and then raise `ServiceUnavailableError`. Others raise `RequestRefusedError`.

    Args:
        url: The address, which may hold a user name and password.
        body: What to send.
        who: How messages name the service, such as "The judge".
        key: A bearer token.
        timeout: The seconds to wait for each attempt.
        busy: The statuses below 500 that are transient.
        fault_in: Returns what is wrong with a reply that should be asked for again, or None to accept it. It may also
            raise `RequestRefusedError`.
        before_each: Called before each attempt, for example to keep to a rate limit.
        patient: Whether to make every retry of `RETRY_SECONDS`, or only the first.
    """
    request, secrets = _build_request(url, body, who, (key or "").strip())
    # A cluster's proxy cannot reach a server on this machine.
    is_local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))

    def attempt() -> Any:
        before_each()
        retry_after = ""
        try:
            with opener.open(request, timeout=timeout) as response:
                if (fault := fault_in(reply := _read_reply(response))) is None:
                    return reply
        except urllib.error.HTTPError as error:
            reason, retry_after = _reason_of(error), error.headers.get("Retry-After", "")
            if error.code < 500 and error.code not in busy:
                raise RequestRefusedError(error.code, _redact(reason, secrets)) from None
            fault = f"status {error.code}, {reason}"
        except RequestRefusedError as refusal:
            raise RequestRefusedError(refusal.status, _redact(refusal.reason, secrets)) from None
        except (OSError, http.client.HTTPException) as error:
            fault = first_line(error)
        failure = ServiceUnavailableError(f"{who} does not answer: {_redact(fault, secrets)}.")
        failure.retry_after = min(int(retry_after[:9]), _MAX_RETRY_AFTER) if retry_after.isdecimal() else 0
        raise failure

    stop = stop_after_attempt(1 + (len(RETRY_SECONDS) if patient else 1))
    return Retrying(retry=retry_if_exception_type(ServiceUnavailableError), wait=_pause, stop=stop, reraise=True)(
        attempt
    )


def _pause(state: Any) -> float:
    """Return the seconds before tenacity's next attempt: the usual pause, or longer if the service asked."""
    return float(max(*RETRY_SECONDS[: state.attempt_number], state.outcome.exception().retry_after))


def _redact(text: str, secrets: list[str]) -> str:
    """Shorten a service's message and hide the secrets in it. It may quote the request, and is shown and stored."""
    for secret in secrets:
        text = text.replace(secret, "[hidden]")
    return " ".join(without_logins(text).split())[:300].rstrip(".")


def map_concurrently(
    send: Callable[[Request], Reply], requests: Sequence[Request], concurrency: int
) -> Iterator[dict[int, Reply]]:
    """Call `send` on each request in threads, and yield the replies as they arrive, by their requests' indices.

    After a failure no more requests start, but the replies of running ones are yielded before it is raised. Ctrl-C does
    not wait for them.
    """
    waiting, running, failure = list(reversed(range(len(requests)))), dict[Future[Reply], int](), None
    while running or (waiting and not failure):
        while waiting and not failure and len(running) < concurrency:
            index = waiting.pop()
            running[run_in_background(partial(send, requests[index]))] = index
        # With no timeout, Windows would not let Ctrl-C through.
        done = {future: running.pop(future) for future in wait(running, 0.5, FIRST_COMPLETED).done}
        failure = failure or next(filter(None, (future.exception() for future in done)), None)
        yield {index: future.result() for future, index in done.items() if not future.exception()}
    if failure:
        raise failure


def _build_request(url: str, body: Any, who: str, key: str) -> tuple[urllib.request.Request, list[str]]:
    """Return the request, and the secrets that it holds, longest first."""
    parts, content = urlsplit(url), None if body is None else json.dumps(body).encode()
    login, _, host = parts.netloc.rpartition("@")
    address = parts._replace(netloc=host).geturl()
    request = urllib.request.Request(address, content, {"Content-Type": "application/json"})
    if not (key.isascii() and key.isprintable()):
        # The library's own error would quote it.
        raise InputError(f"{who} cannot be sent this key, which holds a line break or other odd characters.")
    basic = base64.b64encode(unquote(login if ":" in login else f"{login}:").encode()).decode() if login else ""
    if key or basic:
        request.add_unredirected_header("Authorization", f"Bearer {key}" if key else f"Basic {basic}")
    in_path = set(parts.path.split("/")) - set(public_address(url).split("/"))
    in_query = (pair.rpartition("=")[2] for pair in parts.query.split("&"))
    in_url = {word for word in (*in_path, *in_query) if len(word) > 3}
    secrets = {key, basic, parts.password or parts.username or "", *in_url}
    return request, sorted(filter(None, secrets | set(map(unquote, secrets))), key=len, reverse=True)


def _read_reply(response: Any) -> Any:
    content = response.read(_MAX_REPLY_BYTES)
    if len(content) < _MAX_REPLY_BYTES and getattr(response, "length", None):
        raise http.client.IncompleteRead(content)
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return content.decode(errors="replace").strip()


def _reason_of(error: urllib.error.HTTPError) -> str:
    """Return the service's explanation of an error status, or the status's name if it sent none but a web page."""
    try:
        with error:
            reason = _reason_in(_read_reply(error))
    except (OSError, http.client.HTTPException):
        reason = ""
    return reason if reason and not reason.startswith("<") else str(error.reason)


def _reason_in(reply: Any) -> str:
    while isinstance(reply, dict) and (inner := reply.get("error") or reply.get("message") or reply.get("detail")):
        reply = inner
    return str(reply or "")
