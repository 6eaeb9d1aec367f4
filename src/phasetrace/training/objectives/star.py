"""STaR (Zelikman et al., arXiv:2203.14465): sample, keep what is rewarded, and train on that."""

from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import ClassVar

from phasetrace.data.seeding import seed_of, shuffled
from phasetrace.errors import InputError
from phasetrace.settings import BatchSize, Count, Finite
from phasetrace.training.objectives.base import Batch, BatchSource, ObjectiveDefaults, State, TrainingContext, size_of
from phasetrace.training.objectives.rollouts import RolloutGenerator, Sampled, restored, stored
from phasetrace.training.objectives.supervised import likelihood_batch


@dataclass(eq=False, kw_only=True)
class STaR(Sampled):
    """A round samples `group_size` answers for each of `prompts` problems, and takes `round_steps` steps on those kept.

    Unlike the paper's, each round goes on from the last one's weights, and wrong answers are not rationalised.
    """

    prompts: Count = 3200
    group_size: Count = 1
    round_steps: Count = 30
    batch_size: BatchSize = 64
    keep_above: Finite = 0.0

    name: ClassVar[str] = "star"
    defaults: ClassVar[ObjectiveDefaults] = ObjectiveDefaults(1e-4, 1e-5, "constant", "linear:10", dropout=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature == 0 and self.group_size > 1:
            raise InputError("At temperature 0 a group's samples are all the same. Set group_size to 1.")

    def start(self, session: TrainingContext) -> BatchSource:
        roller, size = RolloutGenerator(self, session, self.prompts * self.group_size), self.task.train_size
        return BatchSource(
            partial(self._batch, session, roller),
            size / self.prompts * self.round_steps if size else None,
            on_own_samples=True,
        )

    def _batch(self, session: TrainingContext, roller: RolloutGenerator, done: int, state: State) -> Batch:
        round, taken = divmod(done, self.round_steps)
        stats, seen = {}, (0, 0)
        if taken == 0:
            rollouts = roller.roll(round * self.prompts, self.prompts, self.group_size, done)
            samples = zip(rollouts.completions, rollouts.rewards, strict=True)
            keeping = [text.finished and reward > self.keep_above for text, reward in samples]
            kept = list(compress(rollouts.sequences, keeping))
            state = {"kept": stored(kept), "why": None if kept else rollouts.why_no_signal()}
            stats = rollouts.stats() | {"kept": len(kept) / len(rollouts.sequences)}
            if rollouts.grades:
                stats["kept_long"] = sum(one.format != "short" for one in compress(rollouts.grades, keeping)) / len(
                    keeping
                )
            stats |= roller.tracked_kl(rollouts.sequences[:256], range(done + 1, done + 1 + self.round_steps))
            seen = size_of(rollouts.sequences)
        if not state["kept"]:
            return Batch(seen=seen, state=state, stats=stats, note=f"no sample was kept, since {state['why']}")
        order = shuffled(len(state["kept"]), taken * self.batch_size, self.batch_size, seed_of(session.seed, round))
        batch = likelihood_batch(restored([state["kept"][at] for at in order]))
        batch.seen, batch.state, batch.stats = seen, state, stats
        return batch
