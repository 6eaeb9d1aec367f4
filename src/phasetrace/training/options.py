"""The loop's settings. docs/training.md explains each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from phasetrace.errors import InputError
from phasetrace.settings import Count, NotNegative, Positive, Seed, Share, ValidatedSettings, Whole
from phasetrace.training.objectives.rank_penalty import RankPenalty

Steps = Count | str | Sequence[Whole]
Beta = Annotated[float, Field(ge=0, lt=1)]


@dataclass
class LoRA(ValidatedSettings):
    """`alpha` is twice the rank unless given. `targets` names modules; by default, every linear layer but the head."""

    rank: Count = 8
    alpha: Positive | None = None
    dropout: Beta = 0.0
    targets: list[str] | None = None


@dataclass(kw_only=True)
class Options(ValidatedSettings):
    """None leaves the choice to the objective, or to the device."""

    steps: Count | None = None
    epochs: Positive | None = None
    seed: Seed = 0
    learning_rate: Positive | None = None
    schedule: Literal["constant", "linear", "cosine", "wsd"] | None = None
    warmup_steps: Whole = 0
    final_rate_share: Share = 0.0
    weight_decay: NotNegative = 0.0
    adam_betas: Sequence[Beta] = (0.9, 0.999)
    max_grad_norm: NotNegative = 1.0
    precision: Literal["float32", "bfloat16", "float16"] | None = None
    lora: Any = None
    rank_penalty: Any = None
    chat_template: str | None = None
    micro_batch_size: Count | None = None
    activation_checkpointing: bool = False
    distributed: bool | Literal["ddp", "fsdp"] = False
    save_at: Steps = "linear:4"
    measure_at: Steps | None = None
    stage: str | None = None
    inherit: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.steps is None) == (self.epochs is None):
            raise InputError("Say how long to train, with either steps or epochs.")
        if len(self.adam_betas) != 2:
            raise InputError(f"adam_betas are two numbers, not {len(self.adam_betas)}.")
        self.lora = LoRA() if self.lora is True else self.lora
        if not (self.lora is None or self.lora is False or isinstance(self.lora, LoRA)):
            raise InputError(f"lora is a LoRA(...), true or false; not {self.lora!r:.60}.")
        if not (self.rank_penalty is None or isinstance(self.rank_penalty, RankPenalty)):
            raise InputError(f'rank_penalty is a RankPenalty("up" or "down", ...); not {self.rank_penalty!r:.60}.')


# These change where the work is done and what is kept of it, so they may differ when a training resumes.
_HOW_COMPUTED = ("micro_batch_size", "activation_checkpointing", "distributed")
INCIDENTAL = ("steps", "epochs", *_HOW_COMPUTED, "save_at", "measure_at", "stage", "inherit")
