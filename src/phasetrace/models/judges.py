"""Judge which of two answers is better, with a language model, a reward model or an OpenAI-compatible endpoint."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import transformers

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import locate, small_json
from phasetrace.checkpoints.series import one_checkpoint
from phasetrace.console import report_progress
from phasetrace.errors import CheckpointError, InputError
from phasetrace.models.context_length import context_length
from phasetrace.models.lm import LM
from phasetrace.models.loading.loader import load_reward_model
from phasetrace.models.remote.endpoint_judge import EndpointJudge
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_detection import needs_chat_template
from phasetrace.models.tokenization.chat_template import template_of
from phasetrace.runs.run import Run
from phasetrace.settings import ValidatedSettings

Case = tuple[str, str, str]

_QUESTION = (
    "Two assistants answered the same request.\n\nRequest:\n{}\n\nAnswer A:\n{}\n\nAnswer B:\n{}\n\n"
    "Which answer is more helpful, correct and to the point? "
)
_ASK_FOR_LETTER = "Reply with the one letter A or B."
_ASK_FOR_VERDICT = (
    'Explain briefly if you wish. End your reply with a line that is "Verdict: A", "Verdict: B" or "Verdict: tie".'
)


def _verdict(margin: float | None) -> float | None:
    return None if margin is None else 0.5 if abs(margin) <= 1e-6 else float(margin > 0)


@dataclass(eq=False)
class Judge(ValidatedSettings):
    """A judge that says which of two answers to a request is better. `WinRate` takes one.

    Args:
        source: A model's folder or hub name, or the URL of an OpenAI-compatible endpoint up to `/v1`. An endpoint's key
            is read from PHASETRACE_JUDGE_KEY.
        model: The name of the model to ask at an endpoint.
        kind: `lm`, `reward` or `endpoint`. By default a local model is a reward model if its config names a sequence
            classifier.
        device: Where a local judge runs.
        dtype: The precision of a local judge.
    """

    source: Any = field(repr=False)
    _: KW_ONLY
    model: str | None = None
    kind: Literal["lm", "reward", "endpoint"] | None = None
    device: str = "auto"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source = os.fspath(self.source)
        self._endpoint = None
        # A mistyped URL must not be taken for a model's name, which messages quote.
        if self.kind == "endpoint" or (re.match(r"[^/\\]{2,}:", self.source) and not Path(self.source).exists()):
            if not self.model:
                raise InputError("An endpoint needs its URL, and the name of the model to ask there (--judge-model).")
            self.kind, self._endpoint = "endpoint", EndpointJudge(self.source, self.model)
        self.kind = self.kind or self._kind_by_config()

    def describe(self) -> dict[str, Any]:
        """Return the settings that identify this judge in a run. They hold no secret."""
        if self._endpoint:
            return {"kind": self.kind, "url": self._endpoint.address, "model": self.model}
        weights = locate(one_checkpoint(self.source), LoadOptions()).weights()
        return {"kind": self.kind, "model": self.source, "weights": weights.fingerprint, "dtype": self.dtype}

    def __call__(self, cases: Sequence[Case]) -> list[float | None]:
        """Return for each case 1 if its first answer is better, 0 if the second is, 0.5 for a tie, or None.

        Args:
            cases: Triples of a request and two answers. One that is too long, or gets no verdict, gives None.
        """
        return self.judge_both_orders(cases)[0] if self.kind == "lm" else list(map(_verdict, self._margins(cases)))

    def judge_both_orders(self, cases: Sequence[Case]) -> tuple[list[float | None], list[list[float | None]]]:
        """Judge each case as it is and with its answers swapped, which cancels a preference for a position.

        Args:
            cases: Triples of a request and two answers.

        Returns:
            Each case's verdict over both orders, and for each case the verdicts of the two orders alone. A local
            judge's margins are summed, and an endpoint's verdicts are averaged.
        """
        both = [order for request, a, b in cases for order in ((request, a, b), (request, b, a))]
        margins = self._margins(both)
        pairs = list(zip(margins[::2], margins[1::2], strict=True))
        sums = [None if given is None or swapped is None else given - swapped for given, swapped in pairs]
        verdicts = [_verdict(total) if total is None or not self._endpoint else (1 + total) / 2 for total in sums]
        return verdicts, [list(map(_verdict, pair)) for pair in pairs]

    def _margins(self, cases: Sequence[Case]) -> list[float | None]:
        """Return how much the judge prefers each first answer to the second. A tie is 0."""
        if self._endpoint:
            verdicts = self._endpoint([_QUESTION.format(*case) + _ASK_FOR_VERDICT for case in cases])
            return [None if verdict is None else verdict - 0.5 for verdict in verdicts]
        scores = self._rewards(cases) if self.kind == "reward" else self._letter_logprobs(cases)
        return [None if pair is None else float(pair[0] - pair[1]) for pair in scores]

    def cache_verdicts_in(self, run: Run) -> None:
        """Keep an endpoint's verdicts in the folder of `run`, so that none is paid for twice."""
        if self._endpoint:
            self._endpoint.cache_in(run.path / "cache" / "judge")

    def temporary_cache(self) -> AbstractContextManager[None]:
        """Return a context manager that caches an endpoint's verdicts until its block ends without an error."""
        return self._endpoint.temporary_cache() if self._endpoint else nullcontext()

    def _kind_by_config(self) -> Literal["lm", "reward"]:
        with self._loading():
            files = locate(one_checkpoint(self.source), LoadOptions()).files
            classes = small_json(files["model/config.json"]).get("architectures") or ()
            adapter = files.get("adapter/adapter_config.json")
            task = small_json(adapter).get("task_type") if adapter else None
        return "reward" if task == "SEQ_CLS" or "SequenceClassification" in "".join(classes) else "lm"

    @cached_property
    def _lm(self) -> LM:
        with self._loading():
            return LM.load(self.source, device=self.device, dtype=self.dtype)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Turn a failure to load the judge into an `InputError`, so that a sweep does not blame a checkpoint."""
        try:
            yield
        except CheckpointError as error:
            if "--trust-remote-code" in str(error) or "--allow-pickle" in str(error):
                raise InputError(
                    f"The judge {self.source} needs to run code of its own, which a judge never may. Choose another, "
                    "or serve it and name the endpoint."
                ) from error
            raise InputError(f"The judge {self.source} cannot be loaded: {error}") from error

    def _letter_logprobs(self, cases: Sequence[Case]) -> list[tuple[float, float] | None]:
        """Return the log-probabilities of A and B, or None for a case that is too long: a cut would hide an answer."""
        lm, texts = self._lm, [_QUESTION.format(*case) + _ASK_FOR_LETTER for case in cases]
        chat = needs_chat_template(lm)
        prompts: list[Any] = [
            [{"role": "user", "content": text}] if chat else f"{text}\nBetter answer:" for text in texts
        ]
        choices = lm.renderer().choices([(prompt, letter) for prompt in prompts for letter in "AB"])
        fits = [lm.token_limit(len(choice.ids)) == len(choice.ids) for choice in choices[::2]]
        kept = [choice for index, choice in enumerate(choices) if fits[index // 2]]
        logprobs = iter(lm.score_tokens(kept) if kept else [])
        return [(next(logprobs).sum(), next(logprobs).sum()) if fit else None for fit in fits]

    @cached_property
    def _reward_model(self) -> tuple[Any, Any]:
        options = LoadOptions(self.device, self.dtype)
        with self._loading(), Downloads(keep=True) as downloads, ExitStack() as on_disk:
            downloads.fetch(files := locate(one_checkpoint(self.source), options))
            folder = on_disk.enter_context(downloads.linked_folder(files))
            return load_reward_model(folder, lambda: on_disk.enter_context(downloads.scratch()), options)

    def _rewards(self, cases: Sequence[Case]) -> list[tuple[float, float] | None]:
        """Return the reward model's scores of both answers, or None for a case that is longer than its context."""
        model, tokenizer = self._reward_model
        context = context_length(model.config) or math.inf
        is_causal = tokenizer.sep_token is None
        rewards = dict.fromkeys((request, answer) for request, *answers in cases for answer in answers)
        for index, (request, answer) in enumerate(rewards):
            if tokenizer.chat_template:
                turns = [{"role": "user", "content": request}, {"role": "assistant", "content": answer}]
                inputs = tokenizer([template_of(tokenizer).whole(turns)], add_special_tokens=False, return_tensors="pt")
            elif is_causal:
                # As TRL and OpenRLHF train one: on a single text, with its score at the EOS.
                text = request + ("" if request[-1:].isspace() or answer[:1].isspace() else "\n") + answer
                ids = tokens.encode(tokenizer, [text], None)[0] + tokens.eos_ids(model, tokenizer)[:1]
                inputs = transformers.BatchEncoding({"input_ids": [ids]}, tensor_type="pt")
            else:
                inputs = tokenizer([request], [answer], return_tensors="pt", verbose=False)
            if inputs["input_ids"].shape[1] <= context:
                with torch.no_grad():
                    rewards[request, answer] = float(model(**inputs.to(model.device)).logits[0, 0])
            report_progress((index + 1) / len(rewards))
        pairs: list[Any] = [(rewards[request, first], rewards[request, second]) for request, first, second in cases]
        return [None if None in pair else pair for pair in pairs]
