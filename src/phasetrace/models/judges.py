"""Judges of two answers to one request: a language model, a reward model, or an OpenAI-compatible endpoint."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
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
from phasetrace.models.tokenization.chat_detection import asks_in_chat
from phasetrace.models.tokenization.chat_template import template_of
from phasetrace.runs.run import Run
from phasetrace.settings import ValidatedSettings

Case = tuple[str, str, str]

_QUESTION = (
    "Two assistants answered the same request.\n\nRequest:\n{}\n\nAnswer A:\n{}\n\nAnswer B:\n{}\n\n"
    "Which answer is more helpful, correct and to the point? "
)
_FOR_A_LETTER = "Reply with the one letter A or B."
_FOR_A_VERDICT = (
    'Explain briefly if you wish. End your reply with a line that is "Verdict: A", "Verdict: B" or "Verdict: tie".'
)


def _verdict(margin: float | None) -> float | None:
    return None if margin is None else 0.5 if abs(margin) <= 1e-6 else float(margin > 0)


@dataclass(eq=False)
class Judge(ValidatedSettings):
    """`source` is a model, or the URL of an endpoint up to `/v1`, which then needs the name of its `model`.

    A local model is a `reward` model if its config names a sequence classifier, unless `kind` says.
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
        if self._endpoint:
            return {"kind": self.kind, "url": self._endpoint.address, "model": self.model}
        weights = locate(one_checkpoint(self.source), LoadOptions()).weights()
        return {"kind": self.kind, "model": self.source, "weights": weights.fingerprint, "dtype": self.dtype}

    def __call__(self, cases: Sequence[Case]) -> list[float | None]:
        """For each request with two answers: 1 if the first is better, 0 if the second, 0.5 for a tie, or None."""
        if self._endpoint:
            return self._endpoint([_QUESTION.format(*case) + _FOR_A_VERDICT for case in cases])
        return self._in_both_orders(cases)[0] if self.kind == "lm" else list(map(_verdict, self._margins(cases)))

    def _in_both_orders(self, cases: Sequence[Case]) -> tuple[list[float | None], list[list[float | None]]]:
        """Each case's verdict, and whether the first place won as it is given and with its answers swapped.

        A local judge's margins are summed over both orders, which cancels its liking for a letter.
        """
        orders = [
            one for request, first, second in cases for one in ((request, first, second), (request, second, first))
        ]
        leads = (
            [None if one is None else one - 0.5 for one in self(orders)] if self._endpoint else self._margins(orders)
        )
        pairs = list(zip(leads[::2], leads[1::2], strict=True))
        sums = [None if given is None or swapped is None else given - swapped for given, swapped in pairs]
        verdicts = [None if one is None else (1 + one) / 2 for one in sums] if self._endpoint else map(_verdict, sums)
        return list(verdicts), [list(map(_verdict, pair)) for pair in pairs]

    def _margins(self, cases: Sequence[Case]) -> list[float | None]:
        scores = self._rewards(cases) if self.kind == "reward" else self._letters(cases)
        return [None if pair is None else float(pair[0] - pair[1]) for pair in scores]

    def _keep_in(self, run: Run) -> None:
        if self._endpoint:
            self._endpoint.keep_in(run.path / "cache" / "judge")

    def _until_all_arrive(self) -> AbstractContextManager[None]:
        return self._endpoint.until_all_arrive() if self._endpoint else nullcontext()

    def _kind_by_config(self) -> Literal["lm", "reward"]:
        try:
            files = locate(one_checkpoint(self.source), LoadOptions()).files
            classes = small_json(files["model/config.json"]).get("architectures") or ()
            adapter = files.get("adapter/adapter_config.json")
            task = small_json(adapter).get("task_type") if adapter else None
        except CheckpointError as error:
            raise self._unloadable(error) from error
        return "reward" if task == "SEQ_CLS" or "SequenceClassification" in "".join(classes) else "lm"

    @cached_property
    def _lm(self) -> LM:
        try:
            return LM.load(self.source, device=self.device, dtype=self.dtype)
        except CheckpointError as error:
            raise self._unloadable(error) from error

    def _unloadable(self, error: CheckpointError) -> InputError:
        if "--trust-remote-code" in str(error) or "--allow-pickle" in str(error):
            return InputError(
                f"The judge {self.source} needs to run code of its own, which a judge never may. Choose another, or "
                "serve it and name the endpoint."
            )
        return InputError(f"The judge {self.source} cannot be loaded: {error}")

    def _letters(self, cases: Sequence[Case]) -> list[tuple[float, float] | None]:
        """The log-probabilities of A and of B. What does not fit is not judged: a cut would hide an answer."""
        lm, texts = self._lm, [_QUESTION.format(*case) + _FOR_A_LETTER for case in cases]
        chat = asks_in_chat(lm)
        prompts: list[Any] = [
            [{"role": "user", "content": text}] if chat else f"{text}\nBetter answer:" for text in texts
        ]
        both = lm.renderer().choices([(prompt, letter) for prompt in prompts for letter in "AB"])
        fitting = [at for at in range(len(cases)) if lm.token_limit(size := len(both[2 * at].ids)) == size]
        found = lm.score_tokens([one for at in fitting for one in both[2 * at : 2 * at + 2]]) if fitting else []
        pairs = {at: (found[2 * place].sum(), found[2 * place + 1].sum()) for place, at in enumerate(fitting)}
        return [pairs.get(at) for at in range(len(cases))]

    @cached_property
    def _reward_model(self) -> tuple[Any, Any]:
        options = LoadOptions(self.device, self.dtype)
        try:
            files = locate(one_checkpoint(self.source), options)
            with Downloads(keep=True) as downloads, ExitStack() as on_disk:
                downloads.fetch(files)
                folder = on_disk.enter_context(downloads.staged(files))
                return load_reward_model(folder, lambda: on_disk.enter_context(downloads.scratch()), options)
        except CheckpointError as error:
            raise self._unloadable(error) from error

    def _rewards(self, cases: Sequence[Case]) -> list[tuple[float, float] | None]:
        model, tokenizer = self._reward_model
        context = context_length(model.config) or math.inf
        is_causal = tokenizer.sep_token is None
        distinct = dict.fromkeys((request, answer) for request, *answers in cases for answer in answers)
        for at, (request, answer) in enumerate(distinct):
            if tokenizer.chat_template:
                turns = [{"role": "user", "content": request}, {"role": "assistant", "content": answer}]
                inputs = tokenizer([template_of(tokenizer).whole(turns)], add_special_tokens=False, return_tensors="pt")
            elif is_causal:
                # As TRL and OpenRLHF train one: on a single text, with its score at the EOS.
                text = request + "\n" * (not (request[-1:].isspace() or answer[:1].isspace())) + answer
                ids = tokens.encode(tokenizer, [text], None)[0] + tokens.eos_ids(model, tokenizer)[:1]
                inputs = transformers.BatchEncoding({"input_ids": [ids]}, tensor_type="pt")
            else:
                inputs = tokenizer([request], [answer], return_tensors="pt", verbose=False)
            if inputs["input_ids"].shape[1] <= context:
                with torch.no_grad():
                    distinct[request, answer] = float(model(**inputs.to(model.device)).logits[0, 0])
            report_progress((at + 1) / len(distinct))
        pairs: list[Any] = [(distinct[request, first], distinct[request, second]) for request, first, second in cases]
        return [None if None in pair else pair for pair in pairs]
