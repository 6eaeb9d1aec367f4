"""Verdicts from an OpenAI-compatible chat endpoint. They are paid for, so each is kept as it arrives."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from phasetrace.console import StatusLine, log
from phasetrace.credentials import public_address
from phasetrace.data.http import Refused, as_they_arrive, error_in, post_json, split_url
from phasetrace.errors import InputError, PhasetraceError
from phasetrace.grading.reasoning import after_reasoning
from phasetrace.models.remote.server import ServerError
from phasetrace.runs.records import digest
from phasetrace.runs.storage.atomic_files import user_cache
from phasetrace.runs.storage.cache import Cache

KEY_VARIABLE = "PHASETRACE_JUDGE_KEY"
_REQUESTS_AT_ONCE = 4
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
    """`A`, `B` or `tie`, from the reply's end or else its first line. Two that differ are none."""
    lines = [line for line in (after_reasoning(reply) or "").split("\n") if line.strip()] or [""]
    # A letter on a line of its own finishes the sentence before it, which may be about the worse answer.
    ending = " ".join(lines[-2:]) if len(lines) > 1 and lines[-2].rstrip(" *_").endswith(":") else lines[-1]
    last_sentence = re.split(r"(?<=[.!]) +", ending.strip())[-1]
    stated = [line for line in lines if re.match(r"\W*(final )?verdict", line, re.IGNORECASE)]
    # `A:` and `Answer A.` may head a discussion, but a first line that is the bare letter does not.
    bare = (
        [lines[0]]
        if lines[0].strip(" *") in ("A", "B") and not any(one.strip(" *:") in ("A", "B") for one in lines[1:])
        else []
    )
    for candidates in (stated, [last_sentence], bare):
        found = {one[1] or "tie" for text in candidates if len(text) < 200 and (one := _VERDICT.fullmatch(text))}
        if found:
            return found.pop() if len(found) == 1 else _NO_VERDICT
    return _NO_VERDICT


class EndpointJudge:
    def __init__(self, url: str, model: str) -> None:
        parts = split_url(url, "The judge's")
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        self._url, self._model = parts._replace(path=f"{path}/chat/completions").geturl(), model
        self.address = public_address(url)
        self._kept: Cache | None = None
        self._passing: list[Cache] | None = None

    def keep_in(self, folder: Path) -> None:
        """For good, as a run does."""
        self._kept = Cache(folder)

    @contextmanager
    def until_all_arrive(self) -> Iterator[None]:
        """With no run, verdicts wait in the user's cache until this block has ended well.

        They are not kept for longer, since another model may later answer under the same name.
        """
        if self._passing is not None:
            yield
            return
        self._passing = caches = list[Cache]()
        try:
            yield
        finally:
            self._passing = None
        for cache in caches:
            cache.discard()

    def __call__(self, questions: Sequence[str]) -> list[float | None]:
        """For each, 1 if the reply names answer A, 0 if it names B, 0.5 for a tie, and None if it has no verdict."""
        keys = [digest([self.address, self._model, question]) for question in questions]
        with self.until_all_arrive():
            assert self._passing is not None
            # By the first question, which a second attempt begins with even under another limit.
            cache = self._kept or Cache(user_cache() / "verdicts" / "".join(keys[:1]))
            self._passing += [cache] * (cache is not self._kept and bool(keys))
            self._fetch(
                {key: one for key, one in zip(keys, questions, strict=True) if cache.get(key) is None},
                len(set(keys)),
                cache,
            )
            verdicts = [_SCORES[cache.get(key)] for key in keys]
            if all(verdict is None for verdict in verdicts):
                # The judge is set up wrongly, and must be asked again once that is mended.
                cache.put_all(dict.fromkeys(keys))
            return verdicts

    def _fetch(self, missing: dict[str, str], total: int, cache: Cache) -> None:
        keys, status = list(missing), StatusLine()
        if done := total - len(missing):
            log.info("  %s of %s verdicts are kept from before.", f"{done:,}", f"{total:,}")
        try:
            for replies in as_they_arrive(self._ask, list(missing.values()), _REQUESTS_AT_ONCE):
                cache.put_all({keys[at]: verdict for at, verdict in replies.items()})
                status.show(f"  {(done := done + len(replies)):,} of {total:,} verdicts")
        except PhasetraceError as error:
            if type(error) is PhasetraceError:
                raise ServerError(
                    f"{error} {done:,} of {total:,} verdicts are kept: run the same command again."
                ) from None
            raise
        finally:
            status.show("")

    def _ask(self, question: str) -> str:
        body = {"model": self._model, "temperature": 0, "messages": [{"role": "user", "content": question}]}
        try:
            reply = post_json(self._url, body, "The judge", key=os.environ.get(KEY_VARIABLE), fault_in=_fault_in)
            text = _text_of(reply["choices"][0]["message"])
        except Refused as refusal:
            mend = f"Check {KEY_VARIABLE}." if refusal.status in (401, 403) else "Check its URL and --judge-model."
            raise InputError(
                f"The judge refused the request with status {refusal.status}: {refusal.reason}. {mend}"
            ) from None
        except (KeyError, IndexError, TypeError, AttributeError):
            raise InputError("The judge's reply is not that of an OpenAI-compatible endpoint. Check its URL.") from None
        # A reply that was cut off may end on any remark.
        return _NO_VERDICT if reply["choices"][0].get("finish_reason") == "length" else verdict_in(text)


def _text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _fault_in(reply: Any) -> str | None:
    if (error := error_in(reply)) or not (isinstance(reply, dict) and "choices" in reply):
        return error
    choice = next(iter(reply["choices"] or ()), None) or {}
    message = choice.get("message") or {}
    # A judge that declines, or thinks until its room is used up, would do so again.
    is_final = message.get("refusal") or choice.get("finish_reason") in ("length", "content_filter")
    return None if is_final or _text_of(message).strip() else "a reply with no text"
