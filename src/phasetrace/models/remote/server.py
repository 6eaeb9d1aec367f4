"""Request completions from an OpenAI-compatible server: vLLM, SGLang, llama.cpp or `transformers serve`."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field

from phasetrace.console import join_and
from phasetrace.credentials import public_url
from phasetrace.data.http import RequestRefusedError, ServiceUnavailableError, error_in, post_json
from phasetrace.errors import CheckpointError, InputError, PhasetraceError
from phasetrace.runs.records import Checkpoint
from phasetrace.settings import ValidatedSettings

KEY_VARIABLE = "PHASETRACE_SERVER_KEY"
_TIMEOUT_SECONDS = 1800
# OpenAI's API and vLLM refuse more. An answer is cut at the others when it arrives.
MAX_STOP_STRINGS = 4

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
FIXED_FILTERS = (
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
    """A request for one completion of at most `limit` tokens, with the prompt as both `ids` and `text`.

    `context_left` is what the model's context holds after the prompt. `filters` are those of `FIXED_FILTERS` that the
    model's generation config sets. The fields' order is part of the keys of cached samples.
    """

    model: str
    ids: list[int]
    text: str
    limit: int
    context_left: int
    temperature: float
    seed: int
    stop_ids: Sequence[int]
    stop: Sequence[str]
    filters: Sequence[str]


@dataclass(frozen=True)
class CompletionResponse:
    """A server's completion. If it `ended` by itself, `tokens` includes the EOS or stop string that ended it.

    `at_stop_string` is whether the server says that it was a stop string.
    """

    text: str
    tokens: int
    ended: bool
    at_stop_string: bool


@dataclass(eq=False)
class Server(ValidatedSettings):
    """A running OpenAI-compatible server that samples in place of a local model. Give it to `trace` as `server`.

    If it needs a key, put that in the environment variable PHASETRACE_SERVER_KEY.

    Args:
        url: Its address up to `/v1`, such as `http://localhost:8000/v1`.
        model: Its name for a checkpoint, by default the checkpoint's path or hub name. For a series, include `{step}`,
            `{revision}` or `{name}`, which is the name of the checkpoint's folder.
        concurrency: The most requests to send at once.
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
        self.url += "" if urlsplit(self.url).path else "/v1"
        self._is_transformers = False

    def model_name(self, checkpoint: Checkpoint) -> str:
        """Return the name that the server has for `checkpoint`, which is `model` with its placeholders filled in."""
        name = (self.model or checkpoint.address).replace("{name}", re.split(r"[/\\]", checkpoint.source)[-1])
        return name.replace("{step}", str(checkpoint.step)).replace("{revision}", str(checkpoint.revision))

    def check_models(self, pending: Sequence[Checkpoint], total: int) -> None:
        """Raise `InputError` unless the server has each checkpoint under a name of its own.

        Some servers answer under any name, which would store one model's rows as another's.

        Args:
            pending: The checkpoints that are still to be measured.
            total: The number of checkpoints in the sweep, including finished ones.
        """
        names = list(map(self.model_name, pending))
        is_fixed = self.model and not re.search(r"\{(step|revision|name)\}", self.model)
        if (is_fixed and total > 1) or len(set(names)) < len(names):
            raise InputError("Each checkpoint needs its own name at the server. Put {step} in --server-model.")
        if not names:
            return
        if (known := self.list_models()) is None:
            raise InputError(f"{public_url(self.url)} lists no models, as an OpenAI-compatible server would.")
        unknown = [name for name in names if name not in known]
        if unknown and not self.loads_by_name(unknown[0]):
            raise InputError(
                f"The server has no model {unknown[0]}; it has {join_and(sorted(set(known))) or 'none'}. "
                "If one of those is this checkpoint, name it with --server-model."
            )

    def list_models(self) -> list[str] | None:
        """Return the names of the server's models, or None if its reply is not such a list."""
        with suppress(RequestRefusedError, KeyError, TypeError):
            return [str(model["id"]) for model in self._post("models", None, patient=False)["data"]]
        return None

    def loads_by_name(self, name: str) -> bool:
        """Return whether this is `transformers serve`, asked for the model `name`.

        It lists only hub models, but needs no check of names, because it refuses any model that it does not serve.
        """
        try:
            self._post("completions", {"model": name, "prompt": "1", "max_tokens": 1, "top_k": -1})
        except RequestRefusedError as refusal:
            return _is_from_transformers(refusal)
        return False

    def complete(self, request: CompletionRequest) -> CompletionResponse:
        """Return the completion for `request`, after checking that the server cut neither the prompt nor the answer."""
        as_transformers = self._is_transformers
        body = _transformers_body(request) if as_transformers else _token_ids_body(request)
        try:
            reply = self._post("completions", body)
            choice, usage = reply["choices"][0], reply["usage"]
            text, reason = choice["text"], choice["finish_reason"]
            tokens, prompt_tokens = int(usage["completion_tokens"]), int(usage["prompt_tokens"])
        except RequestRefusedError as refusal:
            if not as_transformers and _is_from_transformers(refusal):
                self._is_transformers = True
                return self.complete(request)
            raise CheckpointError(f"The server refused it with status {refusal.status}: {refusal.reason}") from None
        except InputError:
            raise
        except (KeyError, IndexError, TypeError, ValueError):
            raise InputError(f"{public_url(self.url)} does not reply like an OpenAI-compatible server.") from None
        if reason not in ("stop", "length") or not isinstance(text, str):
            raise ServerError(f"The server gave up on a sample ({reason!r:.40}). Finished ones are kept: run again.")
        if prompt_tokens != len(request.ids):
            raise CheckpointError(
                f"The server read a prompt of {len(request.ids)} tokens as {prompt_tokens}, so it would answer another "
                "one. Its tokenizer may differ, or its context be too short."
            )
        if reason == "length" and tokens < min(request.limit, request.context_left):
            raise CheckpointError(
                f"The server cut an answer at {tokens} tokens, not {request.limit}. Give it a longer context."
            )
        at_stop_string = isinstance(choice.get("stop_reason") or choice.get("matched_stop"), str)
        return CompletionResponse(text, tokens, reason == "stop" and tokens <= request.limit, at_stop_string)

    def _post(self, path: str, body: Any, *, patient: bool = True) -> Any:
        url, key, who = f"{self.url}/{path}", os.environ.get(KEY_VARIABLE), f"The server at {public_url(self.url)}"
        try:
            return post_json(url, body, who, key=key, timeout=_TIMEOUT_SECONDS, fault_in=_fault_in, patient=patient)
        except RequestRefusedError as refusal:
            if refusal.status in (401, 403):
                reason = f"status {refusal.status}: {refusal.reason}"
                raise InputError(f"{who} refused with {reason}. Check {KEY_VARIABLE}.") from None
            raise
        except ServiceUnavailableError as error:
            raise ServerError(f"{error} Finished samples are kept: run again when it is up.") from None


def _shared_body(request: CompletionRequest, limit: int) -> dict[str, Any]:
    sampling = {
        "temperature": request.temperature,
        "seed": request.seed,
        "max_tokens": min(limit, request.context_left),
    }
    return {"model": request.model, "stream": False, "top_p": 1.0, **sampling}


def _token_ids_body(request: CompletionRequest) -> dict[str, Any]:
    """Return a body with the prompt as token ids, so that the server adds no second BOS."""
    stops = {"stop": list(request.stop), "stop_token_ids": list(request.stop_ids)}
    return {**_shared_body(request, request.limit), **_UNFILTERED, **stops, "prompt": request.ids}


def _transformers_body(request: CompletionRequest) -> dict[str, Any]:
    """Return a body for `transformers serve`, which takes only text and OpenAI's own fields.

    It reports an answer as cut if the EOS is the last token allowed, so one more token is allowed.
    """
    if request.filters:
        raise CheckpointError(f"This server would sample with {join_and(request.filters)}, from its generation config.")
    config = _UNFILTERED_CONFIG | {"do_sample": request.temperature > 0, "eos_token_id": list(request.stop_ids)}
    return {
        **_shared_body(request, request.limit + 1),
        **({"stop": list(request.stop)} if request.stop else {}),
        "prompt": request.text,
        "generation_config": json.dumps(config),
    }


def _is_from_transformers(refusal: RequestRefusedError) -> bool:
    return refusal.status == 422 and "Unexpected fields" in refusal.reason


def _fault_in(reply: Any) -> str | None:
    """Return what is wrong with a reply, or None. A missing completion must not be graded as a wrong answer."""
    if (error := error_in(reply)) or not (isinstance(reply, dict) and "choices" in reply):
        return error
    choice = next(iter(reply["choices"] or ()), None)
    if not isinstance(choice, dict):
        return "a reply with no choices"
    # An answer that ends at once still took a token.
    took_none = isinstance(usage := reply.get("usage"), dict) and not usage.get("completion_tokens")
    return "a reply with no text" if choice.get("text") is None or (not choice["text"] and took_none) else None
