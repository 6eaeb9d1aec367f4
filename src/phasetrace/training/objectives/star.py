"""STaR (Zelikman et al., arXiv:2203.14465): sample answers, keep those that are rewarded, and train on them."""

from dataclasses import dataclass
from functools import partial
from itertools import compress

from phasetrace.data.seeded_random import seed_of, shuffled
from phasetrace.errors import InputError
from phasetrace.settings import BatchSize, Count, Finite
from phasetrace.training.objectives.base import (
    Batch,
    BatchSource,
    ObjectiveDefaults,
    State,
    TrainingContext,
    count_seen,
)
from phasetrace.training.objectives.on_policy import OnPolicyObjective, RolloutGenerator
from phasetrace.training.objectives.rollouts import samples_from_json, samples_to_json


@dataclass(eq=False, kw_only=True)
class STaR(OnPolicyObjective):
    """Rounds of sampling answers, each followed by supervised steps on the answers that were rewarded.

    Unlike the paper's, each round goes on from the last one's weights, and wrong answers are not rationalised.

    Args:
        task: The `Task` whose problems the model answers.
        reward: `"answer"`, `"trace"`, a function with TRL's signature, or a list of those.
        reward_weights: The weight of each reward in their sum. The default is 1 for each.
        length_penalty: This × length / `max_new_tokens` is taken off the reward.
        temperature: The temperature of sampling.
        max_new_tokens: The longest answer. The default is a little more than the task's demonstrations need.
        track_kl: Whether to log the KL from the starting model in the first round and in those that are measured.
        prompts: The number of problems in a round.
        group_size: The number of answers sampled for each problem.
        round_steps: The number of steps taken on a round's answers.
        batch_size: The number of answers in a step.
        keep_above: An answer is kept if it was not cut off and its reward is over this.
    """

    prompts: Count = 3200
    group_size: Count = 1
    round_steps: Count = 30
    batch_size: BatchSize = 64
    keep_above: Finite = 0.0

    defaults = ObjectiveDefaults(1e-4, 1e-5, "constant")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature == 0 and self.group_size > 1:
            raise InputError("At temperature 0 a group's samples are all the same. Set group_size to 1.")

    def start(self, context: TrainingContext) -> BatchSource:
        generator = RolloutGenerator(self, context, self.prompts, self.group_size)
        return BatchSource(partial(self._batch, generator), generator.steps_per_epoch(self.round_steps))

    def _batch(self, generator: RolloutGenerator, step: int, state: State) -> Batch:
        """Sample at the start of a round. For the rest of it, the kept answers are carried in the state."""
        round_index, step_in_round = divmod(step, self.round_steps)
        stats, seen = {}, (0, 0)
        if step_in_round == 0:
            rollouts = generator.generate(round_index * self.prompts, step)
            samples = zip(rollouts.completions, rollouts.rewards, strict=True)
            is_kept = [text.finished and reward > self.keep_above for text, reward in samples]
            kept = list(compress(rollouts.sequences, is_kept))
            state = {"kept": samples_to_json(kept), "why": None if kept else rollouts.why_no_signal()}
            stats = rollouts.stats() | {"kept": len(kept) / len(is_kept)}
            if rollouts.grades:
                kept_long = sum(grade.format != "short" for grade in compress(rollouts.grades, is_kept))
                stats["kept_long"] = kept_long / len(is_kept)
            stats |= generator.kl_stats(rollouts.sequences[:256], step, self.round_steps)
            seen = count_seen(rollouts.sequences)
        if not state["kept"]:
            return Batch(seen=seen, state=state, stats=stats, note=f"no sample was kept, since {state['why']}")
        seed = seed_of(generator.context.seed, round_index)
        order = shuffled(len(state["kept"]), step_in_round * self.batch_size, self.batch_size, seed)
        return Batch(samples_from_json([state["kept"][index] for index in order]), seen=seen, state=state, stats=stats)
