"""The settings of the recipe `post-training`, and the trainings and sweeps that it runs."""

from dataclasses import dataclass

from phasetrace import SFT, Accuracy, Examples, Geometry, Loss, load_task, trace, train
from phasetrace.checkpoints.series import checkpoints
from phasetrace.errors import InputError
from phasetrace.recipes.framework.curves import RunCurves, read_curves
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.settings import Count, Positive, ValidatedSettings


@dataclass(kw_only=True)
class PostTrainingSettings(ValidatedSettings):
    """The settings of `post-training`, with the paper's as the defaults.

    `published` names a released chain of SFT, DPO and RL checkpoints, and `model` is the one that is fine-tuned here.
    Either is left out if it is None. With no `sft_steps`, SFT takes two epochs.
    """

    model: str | None = "allenai/OLMo-2-0425-1B"
    published: str | None = "tulu-3.1-8b"
    rows: Count = 200_000
    held_out: Count = 10_000
    max_tokens: Count = 1024
    sft_steps: Count | None = None
    batch_size: Count = 32
    sft_rate: Positive = 1e-5
    probe_texts: Count = 15_000
    probe_tokens: Count = 512
    problems: Count = 40
    samples: Count = 512
    small_k: Count = 16
    large_k: Count = 256
    rl_checkpoints: Count = 12

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.small_k < self.large_k <= self.samples:
            raise InputError("small_k must be less than large_k, and large_k no more than samples.")


@dataclass(frozen=True)
class ChainCurves:
    """What was measured along one chain of checkpoints, from a base model through SFT, DPO and RL.

    Attributes:
        geometry: RankMe and alpha at every checkpoint of the chain.
        stages: The stage that each of those checkpoints belongs to.
        pass_at_k: pass@k at the end of DPO, halfway through RL, and at the end of RL.
    """

    geometry: RunCurves
    stages: list[str]
    pass_at_k: RunCurves


def train_sft(workspace: Workspace, settings: PostTrainingSettings, model: str, seed: int) -> RunCurves:
    """Fine-tune on Anthropic-HH, and return the loss on it and on Alpaca's instructions."""
    hh, hh_test = Examples(workspace.data["hh"], limit=settings.rows).split(settings.held_out)
    test_sets = {"loss-id": hh_test, "loss-ood": Examples(workspace.data["alpaca"], limit=settings.held_out)}
    run = train(
        model,
        SFT(hh, batch_size=settings.batch_size, max_tokens=settings.max_tokens),
        measures=[Loss(data, max_tokens=settings.max_tokens, name=name) for name, data in test_sets.items()],
        steps=settings.sft_steps,
        epochs=None if settings.sft_steps else 2,
        learning_rate=settings.sft_rate,
        save_at=[],
        measure_at="linear:4",
        **workspace.train_options("sft-hh", seed=seed),
    )
    return read_curves(run)


def measure_chain(workspace: Workspace, settings: PostTrainingSettings, published: str) -> ChainCurves:
    """Measure geometry along a released chain, and pass@k on AMC-23 before, halfway through and after its RL."""
    listed = checkpoints(published)
    before_rl = [checkpoint for checkpoint in listed if checkpoint.step is None]
    rl = checkpoints(
        [checkpoint for checkpoint in listed if checkpoint.step is not None], count=settings.rl_checkpoints
    )
    probe = Geometry(workspace.data["probe"], limit=settings.probe_texts, max_tokens=settings.probe_tokens)
    geometry = trace(series := before_rl + rl, probe, **workspace.trace_options("geometry", "published"))
    halfway = min(rl, key=lambda checkpoint: abs((checkpoint.step or 0) - (rl[-1].step or 0) / 2))
    task = load_task("amc23", workspace.data["amc23"], limit=settings.problems, chat=True)
    accuracy = Accuracy(task, temperatures=[1], samples=settings.samples)
    sampled = trace([before_rl[-1], halfway, rl[-1]], accuracy, **workspace.trace_options("pass-at-k", "published"))
    return ChainCurves(read_curves(geometry), [checkpoint.stage or "" for checkpoint in series], read_curves(sampled))
