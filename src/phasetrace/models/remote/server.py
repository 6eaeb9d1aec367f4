"""An OpenAI-compatible completions server, and how vLLM, SGLang, llama.cpp and `transformers serve` are asked."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field

from phasetrace.console import listed
from phasetrace.credentials import public_url
from phasetrace.data.http import Refused, error_in, post_json
from phasetrace.errors import CheckpointError, InputError, PhasetraceError
from phasetrace.runs.records import Checkpoint
from phasetrace.settings import ValidatedSettings

KEY_VARIABLE = "PHASETRACE_SERVER_KEY"
_SECONDS_A_REPLY = 1800
# OpenAI's API and vLLM refuse more. An answer is cut at the others when it arrives.
MOST_STOPS = 4
_PLACES = ("step", "revision", "name")

# A server fills in what is left out from the model's generation config or its own defaults, such as llama.cpp's
# top_k of 40, and would then not sample from the model's own distribution.
_UNFILTERED = {
    "top_k": -1,
    "min_p": 0.0,
    "typical_p": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "repeat_penalty": 1.0,
    "samplers": ["temperature"],
    "mirostat": 0,
    "dynatemp_range": 0.0,
    "min_tokens": 0,
    "ignore_eos": False,
    # Tags such as </think> may be special tokens.
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "n": 1,
}
_UNFILTERED_CONFIG = {
    "top_k": 0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
}
# `transformers serve` drops a null, and these have no other value that turns them off.
LASTING_FILTERS = (
    "top_h",
    "bad_words_ids",
    "sequence_bias",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "exponential_decay_length_penalty",
    "watermarking_config",
)


class ServerError(PhasetraceError):
    """The server has stopped answering."""


@dataclass(frozen=True)
class CompletionRequest:
    """One completion. `room` is what the model's context leaves after the prompt.

    `filters` are those of `LASTING_FILTERS` that its generation config has.
    """

    model: str
    ids: list[int]
    text: str
    limit: int
    room: int
    temperature: float
    seed: int
    stop_ids: Sequence[int]
    stop: Sequence[str]
    filters: Sequence[str]


@dataclass(frozen=True)
class CompletionResponse:
    """`tokens` counts the EOS or stop string that `ended` it. `at_string`: the server says that a string did."""

    text: str
    tokens: int
    ended: bool
    at_string: bool


@dataclass(eq=False)
class Server(ValidatedSettings):
    """`url` goes up to `/v1`. `model` is the server's name for a checkpoint, by default the checkpoint's own.

    For a series, it holds `{step}`, `{revision}` or `{name}`, the folder's. A key is read from PHASETRACE_SERVER_KEY.
    """

    url: str = field(repr=False)
    _: KW_ONLY
    model: str | None = None
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if re.search("[@?#]", self.url):
            raise InputError(f"A server's URL holds no key, user or query. Put its key in {KEY_VARIABLE}.")
        if not re.fullmatch(r"https?://(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d{1,5})?(?:/[!-~]*)?", self.url):
            raise InputError("A server's URL is like http://localhost:8000/v1.")
        self.url = self.url.rstrip("/").removesuffix("/completions")
        self.url += "/v1" * (not urlsplit(self.url).path)
        self._is_transformers = False

    def _name_of(self, checkpoint: Checkpoint) -> str:
        name = self.model or checkpoint.address
        for place, value in zip(_PLACES, (checkpoint.step, checkpoint.revision, checkpoint.source), strict=True):
            name = name.replace(f"{{{place}}}", re.split(r"[/\\]", str(value))[-1] if place == "name" else str(value))
        return name

    def _check(self, pending: Sequence[Checkpoint], named: int) -> None:
        """Some servers answer under any name, so the name is looked up: the rows must be of the model that they say."""
        names = [self._name_of(one) for one in pending]
        fixed = self.model and not any(f"{{{place}}}" in self.model for place in _PLACES)
        if (fixed and named > 1) or len(set(names)) < len(names):
            raise InputError("Each checkpoint needs its own name at the server. Put {step} in --server-model.")
        if not names:
            return
        try:
            models = self._post("models", None, patient=False)["data"]
            known = {str(one["id"]) for one in models}
        except (Refused, KeyError, TypeError):
            raise InputError(f"{public_url(self.url)} lists no models, as an OpenAI-compatible server would.") from None
        unknown = [name for name in names if name not in known]
        if unknown and not self._loads_by_name(unknown[0]):
            raise InputError(
                f"The server has no model {unknown[0]}; it has {listed(sorted(known)) or 'none'}. "
                "If one of those is this checkpoint, name it with --server-model."
            )

    def _models_if_up(self) -> list[str] | None:
        try:
            return [str(one["id"]) for one in self._post("models", None, patient=False)["data"]]
        except (ServerError, Refused, KeyError, TypeError):
            return None

    def _loads_by_name(self, name: str) -> bool:
        """`transformers serve` lists only hub models, and refuses a name itself if it is not the one that it serves."""
        try:
            self._post("completions", {"model": name, "prompt": "1", "max_tokens": 1, "top_k": -1})
        except Refused as refusal:
            return _is_from_transformers(refusal)
        return False

    def _ask(self, question: CompletionRequest) -> CompletionResponse:
        as_transformers = self._is_transformers
        body = _transformers_body(question) if as_transformers else _usual_body(question)
        try:
            reply = self._post("completions", body)
            choice, usage = reply["choices"][0], reply["usage"]
            text, tokens, read = choice["text"], int(usage["completion_tokens"]), int(usage["prompt_tokens"])
            reason = choice["finish_reason"]
        except Refused as refusal:
            if not as_transformers and _is_from_transformers(refusal):
                self._is_transformers = True
                return self._ask(question)
            raise CheckpointError(f"The server refused it with status {refusal.status}: {refusal.reason}") from None
        except InputError:
            raise
        except (KeyError, IndexError, TypeError, ValueError):
            raise InputError(
                f"The replies of {public_url(self.url)} are not those of an OpenAI-compatible server."
            ) from None
        if reason not in ("stop", "length") or not isinstance(text, str):
            raise ServerError(f"The server gave up on a sample ({reason!r:.40}). Finished ones are kept: run again.")
        if read != len(question.ids):
            raise CheckpointError(
                f"The server read a prompt of {len(question.ids)} tokens as {read}, so it would answer another one. "
                "Its tokenizer may differ, or its context be too short."
            )
        if reason == "length" and tokens < min(question.limit, question.room):
            raise CheckpointError(
                f"The server cut an answer at {tokens} tokens, not {question.limit}. Give it a longer context."
            )
        at_string = isinstance(choice.get("stop_reason") or choice.get("matched_stop"), str)
        return CompletionResponse(text, tokens, reason == "stop" and tokens <= question.limit, at_string)

    def _post(self, path: str, body: Any, *, patient: bool = True) -> Any:
        key, who = os.environ.get(KEY_VARIABLE), f"The server at {public_url(self.url)}"
        try:
            return post_json(
                f"{self.url}/{path}", body, who, key=key, timeout=_SECONDS_A_REPLY, fault_in=_fault_in, patient=patient
            )
        except Refused as refusal:
            if refusal.status in (401, 403):
                raise InputError(
                    f"{who} refused with status {refusal.status}: {refusal.reason}. Check {KEY_VARIABLE}."
                ) from None
            raise
        except InputError:
            raise
        except PhasetraceError as error:
            raise ServerError(f"{error} Finished samples are kept: run again when it is up.") from None


def _shared_body(question: CompletionRequest, limit: int) -> dict[str, Any]:
    sampling = {"temperature": question.temperature, "seed": question.seed, "max_tokens": min(limit, question.room)}
    return {"model": question.model, "stream": False, "top_p": 1.0, **sampling}


def _usual_body(question: CompletionRequest) -> dict[str, Any]:
    """The prompt as ids, so that the server adds no second BOS."""
    stops = {"stop": list(question.stop), "stop_token_ids": list(question.stop_ids)}
    return {**_shared_body(question, question.limit), **_UNFILTERED, **stops, "prompt": question.ids}


def _transformers_body(question: CompletionRequest) -> dict[str, Any]:
    """It takes only text and OpenAI's own fields, and calls an answer cut if its EOS is the last token allowed."""
    if question.filters:
        raise CheckpointError(f"This server would sample with {listed(question.filters)}, from its generation config.")
    config = _UNFILTERED_CONFIG | {"do_sample": question.temperature > 0, "eos_token_id": list(question.stop_ids)}
    return {
        **_shared_body(question, question.limit + 1),
        **({"stop": list(question.stop)} if question.stop else {}),
        "prompt": question.text,
        "generation_config": json.dumps(config),
    }


def _is_from_transformers(refusal: Refused) -> bool:
    return refusal.status == 422 and "Unexpected fields" in refusal.reason


def _fault_in(reply: Any) -> str | None:
    """A completion that is not there must not be graded as a wrong answer."""
    if (error := error_in(reply)) or not (isinstance(reply, dict) and "choices" in reply):
        return error
    choice = next(iter(reply["choices"] or ()), None)
    if not isinstance(choice, dict):
        return "a reply with no choices"
    # An answer that ends at once still took a token.
    took_none = isinstance(usage := reply.get("usage"), dict) and not usage.get("completion_tokens")
    return "a reply with no text" if choice.get("text") is None or (not choice["text"] and took_none) else None
