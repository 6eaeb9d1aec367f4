"""The names that the columns of a table of rollouts usually have. Each tuple is in order of preference."""

from collections.abc import Collection, Iterable

from phasetrace.data.records import column_key

COMPLETION = (
    *("completion", "completions", "output", "outputs", "response", "responses", "generation", "prediction"),
    *("generated_text", "model_output", "model_response", "generations", "full_model_response"),
)
QUESTION = ("question", "problem", "prompt", "input", "query")
_IDS = ("question_id", "prompt_id", "doc_id", "task_id", "uid", "custom_id")
# What tells one problem from another.
PROBLEM = ("problem_id", *QUESTION[:3], *_IDS[:3], "id", *_IDS[3:5], *QUESTION[3:], "custom_id")
# Ids may start again in each data set.
WITHIN = ("data_source", "dataset", "benchmark", "question", "problem")
REWARD = ("reward", "rewards", "score", "scores", "total_reward")
COUNTS, SHARES = ("num_correct", "n_correct", "correct_count", "successes"), ("acc", "accuracy", *REWARD)
# Columns that say whether an answer is right, where the reward may also pay for its form or its length.
CORRECT = (
    *("correct", "is_correct", "correctness", "acc", "accuracy", "passed", "answer_reward", "accuracy_reward"),
    *(*COUNTS, "right", "c"),
)
# In a table of bare counts, the number of samples of which `CORRECT` were right.
SAMPLES = ("n", "samples", "num_samples", "n_samples", "attempts", "trials", "total", "n_rollouts", "num_rollouts", "k")
FINISH_REASON = ("finish_reason", "finish_reasons", "stop_reason")
TOKENS = ("completion_tokens", "output_tokens", "response_tokens", "response_length", "completion_length", "token_ids")
STEP = ("global_step", "step", "training_step", "iteration")
# Rollouts that differ in one of these come from different policies, and are never pooled.
POLICY = ("run", "model", "model_name", "checkpoint", "temperature")
# A whole number in one of these may count repeats of one policy, or tell policies apart.
REPEATS = ("run", "epoch")

FIELDS = {
    "completion": COMPLETION,
    "question": QUESTION,
    "problem_id": PROBLEM,
    "reward": REWARD,
    "correct": CORRECT,
    "samples": SAMPLES,
    "finish_reason": FINISH_REASON,
    "completion_tokens": TOKENS,
    "step": STEP,
}
ALL = tuple(dict.fromkeys(name for names in FIELDS.values() for name in names))


class Layout:
    """Finds the fields of `FIELDS` among a row's columns, whatever their case and spacing.

    Args:
        names: The row's column names, as they are spelt in it.
        chosen: The fields for which the user has named a column. Those outrank any that is merely found.
    """

    def __init__(self, names: Iterable[object], chosen: Collection[str] = ()) -> None:
        self.spelling: dict[str, object] = {}
        for name in names:
            # Of `Output` and `output`, the exact spelling wins.
            if (key := column_key(str(name))) not in self.spelling or key == name:
                self.spelling[key] = name
        self.fields = {field: found[0] for field, usual in FIELDS.items() if (found := self.among(usual))}
        if named := self.among(name for name in chosen if name in CORRECT):
            self.fields["correct"] = named[0]
        if "reward" in chosen and "correct" not in chosen:
            self.fields.pop("correct", None)
        self.problem_columns = (
            ("input", *PROBLEM) if "gts" in self.spelling and "problem_id" not in self.spelling else PROBLEM
        )
        if found := self.among(self.problem_columns):
            self.fields["problem_id"] = found[0]
        # Beside completions, `n` and `total` are settings, and `c` is a choice.
        if "completion" in self.fields:
            self.fields.pop("samples", None)
        if "samples" not in self.fields and column_key(str(self.fields.get("correct"))) == "c":
            del self.fields["correct"]

    def among(self, usual: Iterable[str]) -> list[object]:
        """Return the row's spelling of each of these columns that it has."""
        return [self.spelling[name] for name in usual if name in self.spelling]

    @property
    def has_score(self) -> bool:
        """Whether a row says how good its rollouts are."""
        return "reward" in self.fields or "correct" in self.fields

    @property
    def is_readable(self) -> bool:
        """Whether a row has anything of a rollout: a completion, or a score."""
        return "completion" in self.fields or self.has_score

    @property
    def is_surely_rollouts(self) -> bool:
        """Whether the columns rule out a log of a training, which may have a `reward` or an `accuracy` too."""
        if "completion" in self.fields:
            return self.has_score or "problem_id" in self.fields or bool(self.among(("answer", "gts", "target")))
        is_counts = "samples" in self.fields and (self.among(("id", "idx", "index")) or "step" not in self.fields)
        is_counts = is_counts and not self.among(("acc", "accuracy", *REWARD, *POLICY))
        return self.has_score and bool(is_counts or self.among(("problem_id", "question", "problem", *_IDS)))
