"""The settings of the training loop and of LoRA. docs/reference/training.md explains each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from phasetrace.errors import InputError
from phasetrace.settings import Count, NotNegative, Positive, Seed, Share, ValidatedSettings, Whole
from phasetrace.training.lr_schedules import Schedule
from phasetrace.training.objectives.rank_penalty import RankPenalty

StepSpacing = Count | str | Sequence[Whole]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["float32", "bfloat16", "float16"]


@dataclass
class LoRA(ValidatedSettings):
    """The settings of a low-rank adapter (Hu et al., arXiv:2106.09685), which trains while the model stays frozen.

    Args:
        rank: The inner dimension of each adapter's two matrices.
        alpha: An adapter's output is multiplied by `alpha` / `rank`. The default is twice the rank.
        dropout: The dropout on an adapter's input.
        targets: The names of the modules to adapt. The default is every linear layer but the output head.
    """

    rank: Count = 8
    alpha: Positive | None = None
    dropout: BelowOne = 0.0
    targets: list[str] | None = None


@dataclass(kw_only=True)
class TrainingOptions(ValidatedSettings):
    """The keywords of `train`, other than those for loading. None leaves the choice to the objective or the device."""

    steps: Count | None = None
    epochs: Positive | None = None
    seed: Seed = 0
    learning_rate: Positive | None = None
    schedule: Schedule | None = None
    warmup_steps: Whole = 0
    final_rate_share: Share = 0.0
    weight_decay: NotNegative = 0.0
    adam_betas: Sequence[BelowOne] = (0.9, 0.999)
    max_grad_norm: NotNegative = 1.0
    precision: Precision | None = None
    lora: Any = None
    rank_penalty: Any = None
    chat_template: str | None = None
    micro_batch_size: Count | None = None
    activation_checkpointing: bool = False
    distributed: bool | Literal["ddp", "fsdp"] = False
    save_at: StepSpacing = "linear:4"
    measure_at: StepSpacing | None = None
    stage: str | None = None
    inherit: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.steps is None) == (self.epochs is None):
            raise InputError("Say how long to train, with either steps or epochs.")
        if len(self.adam_betas) != 2:
            raise InputError(f"adam_betas must be two numbers, not {len(self.adam_betas)}.")
        self.lora = LoRA() if self.lora is True else self.lora
        if not (self.lora is None or self.lora is False or isinstance(self.lora, LoRA)):
            raise InputError(f"lora must be a LoRA(...), true or false; not {self.lora!r:.60}.")
        if not (self.rank_penalty is None or isinstance(self.rank_penalty, RankPenalty)):
            raise InputError(f'rank_penalty must be a RankPenalty("up" or "down"); not {self.rank_penalty!r:.60}.')
