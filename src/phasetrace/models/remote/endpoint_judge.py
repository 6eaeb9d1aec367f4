"""Ask an OpenAI-compatible chat endpoint which of two answers is better, caching each verdict as it arrives."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from phasetrace.console import StatusLine
from phasetrace.credentials import public_address
from phasetrace.data.http import (
    RequestRefusedError,
    ServiceUnavailableError,
    error_in,
    post_json,
    split_url,
)
from phasetrace.errors import InputError
from phasetrace.grading.reasoning import after_reasoning
from phasetrace.models.remote.reply_cache import fill_cache
from phasetrace.models.remote.server import ServerError
from phasetrace.runs.records import digest
from phasetrace.runs.storage.atomic_files import user_cache
from phasetrace.runs.storage.response_cache import ResponseCache

KEY_VARIABLE = "PHASETRACE_JUDGE_KEY"
_CONCURRENCY = 4
_NAME = r"[\s*_`\"'(\[]*(?:(?:answer|response|assistant) )?[*_(]*(?-i:([AB])|([Tt]ie))\b[\s*_`\"')\]]*"
# A whole line, or the last sentence, that says nothing but which is better. A remark on one answer is no vote for it.
_VERDICT = re.compile(
    rf"[\W_]*(?:(?:so|therefore|thus|overall),? )?"
    r"(?:(?:the |my )?(?:final )?(?:verdict|winner|(?:better |best )?(?:answer|one))"
    rf"[*_]*(?: is)?:?)?{_NAME}(?:is (?:the )?(?:better|best|winner)(?: answer| one)?)?[\W_]*",
    re.IGNORECASE,
)
_NO_VERDICT = "none"
_SCORES = {"A": 1.0, "B": 0.0, "tie": 0.5, _NO_VERDICT: None}


def verdict_in(reply: str) -> str:
    """Return `A`, `B` or `tie` from a judge's reply, or `none` if it gives no verdict or two that differ.

    Lines that start with "Verdict" come first, then the last sentence, then a first line that is a bare letter.
    """
    lines = [line for line in (after_reasoning(reply) or "").split("\n") if line.strip()] or [""]
    # A letter on a line of its own finishes the sentence before it, which may be about the worse answer.
    ending = " ".join(lines[-2:]) if len(lines) > 1 and lines[-2].rstrip(" *_").endswith(":") else lines[-1]
    last_sentence = re.split(r"(?<=[.!]) +", ending.strip())[-1]
    stated = [line for line in lines if re.match(r"\W*(final )?verdict", line, re.IGNORECASE)]
    # `A:` and `Answer A.` may head a discussion, but a first line that is the bare letter does not.
    is_bare = lines[0].strip(" *") in ("A", "B") and not any(line.strip(" *:") in ("A", "B") for line in lines[1:])
    for candidates in (stated, [last_sentence], lines[:1] if is_bare else []):
        named = {match[1] or "tie" for text in candidates if len(text) < 200 and (match := _VERDICT.fullmatch(text))}
        if named:
            return named.pop() if len(named) == 1 else _NO_VERDICT
    return _NO_VERDICT


class EndpointJudge:
    """A judge that is the chat model `model` at `url`. `address` is that URL without its secrets."""

    def __init__(self, url: str, model: str) -> None:
        parts = split_url(url, "The judge's")
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        self._url, self._model = parts._replace(path=f"{path}/chat/completions").geturl(), model
        self.address = public_address(url)
        self._run_cache: ResponseCache | None = None
        self._temporary_caches: list[ResponseCache] | None = None

    def cache_in(self, folder: Path) -> None:
        """Keep verdicts permanently in `folder`, which belongs to a run."""
        self._run_cache = ResponseCache(folder)

    @contextmanager
    def temporary_cache(self) -> Iterator[None]:
        """With no run, keep verdicts in the user's cache until this block ends without an error.

        They are not kept for longer, since another model may later answer under the same name.
        """
        if self._temporary_caches is not None:
            yield
            return
        self._temporary_caches = caches = list[ResponseCache]()
        try:
            yield
        finally:
            self._temporary_caches = None
        for cache in caches:
            cache.discard()

    def __call__(self, questions: Sequence[str]) -> list[float | None]:
        """Return for each question 1 if the judge prefers A, 0 for B, 0.5 for a tie, and None for no verdict."""
        keys = [digest([self.address, self._model, question]) for question in questions]
        with self.temporary_cache():
            assert self._temporary_caches is not None
            # By the first question, which a second attempt begins with even under another limit.
            cache = self._run_cache or ResponseCache(user_cache() / "verdicts" / "".join(keys[:1]))
            if keys and cache is not self._run_cache:
                self._temporary_caches.append(cache)
            self._fetch(dict(zip(keys, questions, strict=True)), cache)
            verdicts = [_SCORES[cache.get(key)] for key in keys]
            if all(verdict is None for verdict in verdicts):
                # The judge is set up wrongly, and must be asked again once that is mended.
                cache.put_all(dict.fromkeys(keys))
            return verdicts

    def _fetch(self, questions: dict[str, str], cache: ResponseCache) -> None:
        status, done = StatusLine(), 0
        try:
            for done in fill_cache(cache, questions, self._ask, _CONCURRENCY):
                status.show(f"  {done:,} of {len(questions):,} verdicts")
        except ServiceUnavailableError as error:
            kept = f"{done:,} of {len(questions):,} verdicts are kept"
            raise ServerError(f"{error} {kept}: run the same command again.") from None
        finally:
            status.show("")

    def _ask(self, question: str) -> str:
        body = {"model": self._model, "temperature": 0, "messages": [{"role": "user", "content": question}]}
        try:
            reply = post_json(self._url, body, "The judge", key=os.environ.get(KEY_VARIABLE), fault_in=_fault_in)
            text = _text_of(reply["choices"][0]["message"])
        except RequestRefusedError as refusal:
            advice = f"Check {KEY_VARIABLE}." if refusal.status in (401, 403) else "Check its URL and --judge-model."
            raise InputError(f"The judge refused with status {refusal.status}: {refusal.reason}. {advice}") from None
        except (KeyError, IndexError, TypeError, AttributeError):
            raise InputError("The judge's reply is not that of an OpenAI-compatible endpoint. Check its URL.") from None
        # A reply that was cut off may end on any remark.
        return _NO_VERDICT if reply["choices"][0].get("finish_reason") == "length" else verdict_in(text)


def _text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _fault_in(reply: Any) -> str | None:
    """Return what is wrong with a reply that should be asked for again, or else None."""
    if (error := error_in(reply)) or not (isinstance(reply, dict) and "choices" in reply):
        return error
    choice = next(iter(reply["choices"] or ()), None) or {}
    message = choice.get("message") or {}
    # A judge that declines, or thinks until its room is used up, would do so again.
    is_final = message.get("refusal") or choice.get("finish_reason") in ("length", "content_filter")
    return None if is_final or _text_of(message).strip() else "a reply with no text"
