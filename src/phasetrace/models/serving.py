"""A model whose answers are sampled by a server. Only its config and tokenizer are read here."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

from phasetrace.console import log, report_progress
from phasetrace.machine import in_background
from phasetrace.models import loading, tokens
from phasetrace.models.lm import LM, token_limit
from phasetrace.models.options import LoadOptions
from phasetrace.models.sampling import Completion, Request, Rules
from phasetrace.models.server import LASTING_FILTERS, Question, Reply, Server
from phasetrace.runs.cache import Cache
from phasetrace.runs.records import Checkpoint, digest
from phasetrace.team import current_team


def served(
    folder: Path, options: LoadOptions, server: Server, checkpoint: Checkpoint, drawn: Cache
) -> tuple[LM, list[str]]:
    """`drawn` keeps each sample as it arrives."""
    lm = LM(*loading.load_weightless(folder, options))
    lm._sampler = _ServerSampler(server, server._name_of(checkpoint), lm, drawn)
    return lm, ["Its answers were sampled by a server, whose weights and precision cannot be checked from here."]


class _ServerSampler:
    def __init__(self, server: Server, name: str, lm: LM, drawn: Cache) -> None:
        self._server, self._name, self._drawn, self._tokenizer = server, name, drawn, lm.tokenizer
        self._context = token_limit(lm, 2**31)
        self._filters = [name for name in LASTING_FILTERS if getattr(lm.model.generation_config, name, None)]

    def completions(self, requests: Sequence[Request], rules: Rules, tokenizer: Any) -> list[Completion]:
        # A server would stop at a line break that begins the answer, so white space alone is looked for here.
        stop = [one for one in (rules.stop_strings.strings if rules.stop_strings else ()) if one.strip()]
        texts = {ids: self._text_of(list(ids)) for ids in {tuple(one.prompt) for one in requests}}
        questions = [
            Question(
                self._name,
                one.prompt,
                texts[tuple(one.prompt)],
                one.limit,
                max(1, self._context - len(one.prompt)),
                rules.temperature,
                one.key % 2**31,
                rules.stop_ids,
                stop,
                self._filters,
            )
            for one in requests
        ]
        replies = current_team().first("asking the server", lambda: self._replies(questions))
        return [self._completion(reply, one.limit, rules) for reply, one in zip(replies, requests, strict=True)]

    def _text_of(self, ids: list[int]) -> str:
        """Without the BOS that a server's tokenizer will add again."""
        bare = ids[1:] if next(tokens.prefixed(self._tokenizer, [ids[1:]])) == ids else ids
        return str(self._tokenizer.decode(bare, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _replies(self, questions: Sequence[Question]) -> list[Reply]:
        keys = [digest([at, *vars(one).values()]) for at, one in enumerate(questions)]
        waiting = [at for at in reversed(range(len(keys))) if self._drawn.get(keys[at]) is None]
        if kept := len(keys) - len(waiting):
            log.info("  %s of %s samples are kept from before.", f"{kept:,}", f"{len(keys):,}")
        running: dict[Future[Reply], int] = {}
        failure = None
        # After a failure nothing more is asked, but what is under way may still arrive.
        while running or (waiting and not failure):
            while waiting and not failure and len(running) < self._server.concurrency:
                at = waiting.pop()
                running[in_background(partial(self._server._ask, questions[at]))] = at
            done = wait(running, return_when=FIRST_COMPLETED).done
            failure = failure or next(filter(None, (one.exception() for one in done)), None)
            self._drawn.put_all({keys[running[one]]: astuple(one.result()) for one in done if not one.exception()})
            running = {one: at for one, at in running.items() if one not in done}
            report_progress(1 - (len(waiting) + len(running)) / len(keys))
        if failure:
            raise failure
        return [Reply(*self._drawn.get(key)) for key in keys]

    def _completion(self, reply: Reply, limit: int, rules: Rules) -> Completion:
        text, length = reply.text, min(limit, reply.tokens - (reply.ended and not reply.at_string))
        if reply.tokens > limit and len(ids := self._encoded(text)) > limit:
            text = str(self._tokenizer.decode(ids[:limit], clean_up_tokenization_spaces=False))
        end = rules.stop_strings.start_in(text) if rules.stop_strings else None
        if rules.stop_strings and end is not None:
            stop = min((one for one in rules.stop_strings.strings if text.startswith(one, end)), key=len)
            length = min(limit, reply.tokens, len(self._encoded(text[:end] + stop)))
        found = Completion(text[:end])
        found.length, found.finished = length, reply.ended or end is not None
        return found

    def _encoded(self, text: str) -> list[int]:
        return tokens.bare(self._tokenizer, [text])[0]
