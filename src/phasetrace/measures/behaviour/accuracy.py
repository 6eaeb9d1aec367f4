"""`Accuracy`: a task's test problems, answered greedily and by sampling."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace import keys
from phasetrace.console import log, plural
from phasetrace.errors import InputError
from phasetrace.measures.behaviour import answers
from phasetrace.measures.behaviour.answers import written_answers
from phasetrace.measures.corpus.indexes import add_scores_apart, open_index, problems_in_corpus
from phasetrace.models.lm import LM
from phasetrace.models.tokenization.chat_detection import is_chat_model
from phasetrace.runs.records import Measurement, Sample, digest
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.runs.storage.samples import SampleFile
from phasetrace.settings import Count, NotNegative
from phasetrace.tasks.problem import Problem
from phasetrace.tasks.scores import grade_sample, score_samples

MAX_SAMPLES = 5_000_000
# These settings decide which samples are wanted, and not what any one of them is.
_SELECTING_SETTINGS = ("problems", "temperatures", "samples", "forecast", "chat", "contamination")

StoredSamples = Iterable[tuple[int | None, Iterable[Sample]]]


@dataclass(eq=False, kw_only=True)
class Accuracy(answers.TaskMeasure):
    """Measures accuracy and length on a task's test problems; with several samples, pass@k and the majority vote too.

    A task with choices is scored by their likelihoods, and nothing is sampled.
    docs/methods/behaviour.md lists the metrics.

    Args:
        task: A `Task`, such as `load_task("gsm8k")`.
        temperatures: The temperatures to answer at, each of which gives a variant. 0 is greedy.
        samples: The number of answers to each problem at each temperature above 0.
        limit: Ask only this many of the first test problems.
        max_new_tokens: The most tokens of an answer. By default the task decides.
        seed: The seed of the sampling, which is the same for every checkpoint.
        index: The training corpus, as folders made by `build_index` or an `NgramIndex`. The problems that it holds
            are marked, and scored apart from the rest too.
        name: What its rows are called in a run.
    """

    temperatures: Sequence[NotNegative] = (0, 1)
    samples: Count = 1
    index: Any = None
    name: str = "accuracy"

    runs_on_every_process = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.temperatures = sorted({float(temperature) for temperature in self.temperatures})
        if not self.temperatures:
            raise InputError("Accuracy needs a temperature. 0 is greedy.")
        if self.problems[0].choices:
            self.temperatures, self.samples, self.max_new_tokens, self.seed = [], 1, None, 0
        if (count := len(self.problems) * self.samples * len(self.temperatures)) > MAX_SAMPLES:
            raise InputError(f"That is {count:,} samples a checkpoint, and the limit is {MAX_SAMPLES:,}.")
        self.index = None if self.index is None else open_index(self.index)
        self._checked: tuple[list[Problem], list[dict[str, Any]]] = ([], [])

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        """Return the settings of the series. `inputs` says which problems the checkpoints were trained on."""
        settings = {**super().prepare(inputs), "temperatures": list(self.temperatures), "samples": self.samples}
        return settings | ({"contamination": digest([self.index.digest, self._in_corpus()])} if self.index else {})

    def can_reuse_samples(self, earlier: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
        """Return whether two series' settings differ only in the number of samples, the temperatures or the grader."""

        def deciding(settings: Mapping[str, Any]) -> Any:
            task = {name: value for name, value in settings["task"].items() if name not in ("grader", "code", "name")}
            return {name: value for name, value in settings.items() if name not in _SELECTING_SETTINGS} | {"task": task}

        return {"temperatures", "task"} <= earlier.keys() and deciding(earlier) == deciding(now)

    def __call__(self, lm: LM, stored: StoredSamples = ()) -> Measurement:
        """Measure a model.

        Args:
            lm: The model.
            stored: Sets of samples by the same weights, each after the `max_new_tokens` that it was drawn under.
                Those that are wanted are graded again, and not drawn again.
        """
        samples, limit, first = SampleFile(), self._answer_limit(lm), self.problems[0]
        marked = {item["problem"] for item in self._in_corpus()}

        def mark(sample: Sample) -> Sample:
            # A stored sample may have been marked by another index.
            sample.pop("in_corpus", None)
            return sample | {"in_corpus": sample["problem"] in marked} if self.index else sample

        if limit is None:
            chosen = answers.chosen_answers(lm, self.problems)[0]
            samples.extend(map(mark, ({"variant": keys.CHOICES, **sample} for sample in chosen)))
        else:
            answers.require_gradable(lm, self.task)
            usable = (sample for drawn_under, group in stored if drawn_under in (limit, None) for sample in group)
            reused, positions = self._index_stored(usable)
            for temperature in self.temperatures:
                wanted = positions[keys.decoding_variant(temperature)]
                samples.extend(map(mark, self._sample(lm, temperature, limit, reused, wanted)))
        result = score_samples(samples, limit, answers.context_limit(lm))
        in_chat = not isinstance(answers.format_problems(lm, [first])[0].prompt, str)
        result.details |= {"kind": "accuracy", "chat": in_chat, "data": self.task.test_source}
        if self.index:
            add_scores_apart(result, sorted(marked))
            result.details |= {"index": self.index.describe()["index"], "in_corpus": self._in_corpus()}
        if first.chat_prompt and not in_chat and is_chat_model(lm):
            result.notes.append(
                "It is a chat model, but is asked in plain text, as the rest of its stage is. To ask the whole stage "
                "in the chat template, use --chat."
            )
        return result

    def _in_corpus(self) -> list[dict[str, Any]]:
        """Return a record of each problem that the index holds. The corpus is searched once for all checkpoints."""
        if self.index and self._checked[0] != self.problems:
            self._checked = self.problems, problems_in_corpus(self.index, self.problems)
        return self._checked[1]

    def _index_stored(self, stored: Iterable[Sample]) -> tuple[SampleFile, dict[str, NDArray[Any]]]:
        """Return the wanted samples, and for each variant their positions by problem and draw. -1 marks a gap."""
        reused, count = SampleFile(), len(self.problems)
        draws = {
            keys.decoding_variant(temperature): self.samples if temperature else 1 for temperature in self.temperatures
        }
        positions = {variant: np.full((count, wanted), -1) for variant, wanted in draws.items()}
        for sample in stored:
            variant, problem, draw = sample["variant"], sample["problem"], sample["draw"]
            if problem < count and draw < draws.get(variant, 0) and positions[variant][problem, draw] < 0:
                positions[variant][problem, draw] = len(reused)
                reused.append(sample)
        return reused, positions

    def _sample(
        self, lm: LM, temperature: float, limit: int, reused: SampleFile, positions: NDArray[Any]
    ) -> Iterator[Sample]:
        """Yield one temperature's samples by problem and then by draw, drawing only those that are not stored."""
        wanted, done = positions.shape[1], int((positions >= 0).all(axis=0).cumprod().sum())
        if 0 < done < wanted:
            log.info("  %s: adding %s to the %s stored.", self.name, plural(wanted - done, "sample"), f"{done:,}")
        variant, draws = keys.decoding_variant(temperature), range(done, wanted)
        drawn = written_answers(lm, self.task, self.problems, temperature, draws, limit, self.seed) if draws else ()
        for problem, row in zip(self.problems, positions, strict=True):
            yield from (grade_sample(self.task, problem, reused[position]) for position in row[:done])
            yield from ({"variant": variant, **sample} for _, sample in islice(drawn, len(draws)))
