"""A task's test problems, answered greedily and by sampling."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.console import counted, log
from phasetrace.errors import InputError
from phasetrace.measures.behaviour.answers import (
    answer_room,
    chosen_answers,
    context_of,
    format_settings,
    posed,
    require_gradable,
    test_problems_of,
    written_answers,
)
from phasetrace.models.lm import LM
from phasetrace.models.tokenization.chat_detection import is_chat_model
from phasetrace.runs.records import Measurement
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.runs.storage.samples import SampleFile
from phasetrace.settings import Count, NotNegative, Seed, ValidatedSettings
from phasetrace.tasks.code_fingerprint import code_fingerprint
from phasetrace.tasks.fingerprint import describe_task
from phasetrace.tasks.scores import CHOICES, Sample, measurement_of, variant_at, with_grade
from phasetrace.tasks.splits import for_measuring

_SAMPLING = ("problems", "temperatures", "samples", "forecast", "chat")
MOST_SAMPLES = 5_000_000


@dataclass(eq=False)
class Accuracy(ValidatedSettings):
    """Accuracy and length at each temperature, and by format; with several samples, pass@k and the majority.

    Temperature 0 is greedy. At the others, each problem gets `samples` answers. Choices are scored by likelihood.
    """

    task: Any
    _: KW_ONLY
    temperatures: Sequence[NotNegative] = (0, 1)
    samples: Count = 1
    limit: Count | None = None
    max_new_tokens: Count | None = None
    seed: Seed = 0
    name: str = "accuracy"

    _splits = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.temperatures = sorted({float(temperature) for temperature in self.temperatures})
        self._given, self._problems = self.task, test_problems_of(self.task, self.limit)
        if not self.temperatures:
            raise InputError("Accuracy needs a temperature. 0 is greedy.")
        if self._problems[0].choices:
            # Choices are scored by their likelihoods, and nothing is sampled.
            self.temperatures, self.samples, self.max_new_tokens, self.seed = [], 1, None, 0
        if (count := len(self._problems) * self.samples * len(self.temperatures)) > MOST_SAMPLES:
            raise InputError(f"That is {count:,} samples a checkpoint, and the limit is {MOST_SAMPLES:,}.")

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        self.task = for_measuring(self._given, inputs)
        self._problems = test_problems_of(self.task, self.limit)
        return {
            "task": describe_task(self.task, training=False) | {"code": code_fingerprint(type(self.task))},
            "problems": len(self._problems),
            "temperatures": list(self.temperatures),
            "samples": self.samples,
            "max_new_tokens": self.max_new_tokens,
            "seed": self.seed,
            **format_settings(self._problems),
        }

    def builds_on(self, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
        """Samples stay good when their number, the temperatures or the grader change."""

        def deciding(settings: Mapping[str, Any]) -> Any:
            task = {name: value for name, value in settings["task"].items() if name not in ("grader", "code", "name")}
            return {name: value for name, value in settings.items() if name not in _SAMPLING} | {"task": task}

        return "temperatures" in earlier and deciding(earlier) == deciding(now)

    def __call__(self, lm: LM, stored: Iterable[tuple[int | None, Iterable[Sample]]] = ()) -> Measurement:
        """`stored` has samples by the same weights, each set with the limit on new tokens that it was drawn under.

        Those that are wanted are graded again and not drawn again.
        """
        samples, limit = SampleFile(), None
        if self._problems[0].choices:
            samples.extend({"variant": CHOICES, **one} for one in chosen_answers(lm, self._problems)[0])
        else:
            require_gradable(lm, self.task)
            limit = self.max_new_tokens or answer_room(lm, self.task)
            have, places = self._wanted_of(one for room, own in stored if room in (limit, None) for one in own)
            for temperature in self.temperatures:
                samples.extend(self._written(lm, temperature, limit, have, places[variant_at(temperature)]))
        result = measurement_of(samples, limit, context_of(lm))
        result.details |= {
            "kind": "accuracy",
            "chat": (chat := not isinstance(posed(lm, self._problems[:1])[0].prompt, str)),
        }
        if self._problems[0].chat_prompt and not chat and is_chat_model(lm):
            result.notes.append(
                "It is a chat model, but is asked in plain text, as the rest of its stage is. To ask the whole stage "
                "in the chat template, use --chat."
            )
        return result

    def _wanted_of(self, stored: Iterable[Sample]) -> tuple[SampleFile, dict[str, NDArray[Any]]]:
        """For each variant, a table by problem and draw gives their places, and -1 for one that is missing."""
        have, count = SampleFile(), len(self._problems)
        places = {variant_at(one): np.full((count, self.samples if one else 1), -1) for one in self.temperatures}
        for sample in stored:
            table, at = places.get(sample["variant"]), (sample["problem"], sample["draw"])
            if table is not None and at[0] < count and at[1] < table.shape[1] and table[at] < 0:
                table[at] = len(have)
                have.append(sample)
        return have, places

    def _written(
        self, lm: LM, temperature: float, limit: int, have: SampleFile, places: NDArray[Any]
    ) -> Iterator[Sample]:
        """By problem, and then by draw."""
        wanted, done = places.shape[1], int((places >= 0).all(axis=0).cumprod().sum())
        if 0 < done < wanted:
            log.info("  %s: adding %s to the %s stored.", self.name, counted(wanted - done, "sample"), f"{done:,}")
        how: dict[str, Any] = {"temperature": temperature, "limit": limit, "seed": self.seed}
        drawn = (
            written_answers(lm, self.task, self._problems, draws=range(done, wanted), **how) if done < wanted else ()
        )
        for problem, own in zip(self._problems, places, strict=True):
            yield from (with_grade(self.task, problem, have[at]) for at in own[:done])
            yield from ({"variant": variant_at(temperature), **one} for _, one in islice(drawn, wanted - done))
