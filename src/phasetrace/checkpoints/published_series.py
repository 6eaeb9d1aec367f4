"""The published model families that have a short name, such as `pythia-1b`. Their revisions come from the hub."""

import re
from dataclasses import dataclass

PYTHIA_SIZES = ("14m", "31m", "70m", "160m", "410m", "1b", "1.4b", "2.8b", "6.9b", "12b")


@dataclass(frozen=True)
class PublishedSeries:
    """A hub repository whose revisions are the checkpoints of one training.

    Attributes:
        repo: The repository's name, with its owner.
        tokens_per_step: The tokens in one batch, or None if that is unknown.
        stage: The stage of the revisions whose names give none.
        stage1_steps: The length of stage 1, from whose end stage 2 counts its tokens.
        earlier_stages: Pairs of a stage and its repository, for earlier stages that were published separately.
        prefers_shards: Whether a single weight file beside shards is known to be a stale copy.
    """

    repo: str
    tokens_per_step: int | None
    stage: str | None = None
    stage1_steps: int | None = None
    earlier_stages: tuple[tuple[str, str], ...] = ()
    prefers_shards: bool = False

    def tokens(self, stage: str | None, step: int) -> int | None:
        """Return the number of tokens trained on by a step of a stage, or None if that is unknown."""
        if self.tokens_per_step is None:
            return None
        if stage in (None, "stage1"):
            return step * self.tokens_per_step
        if stage and self.stage1_steps and re.match(r"stage2\b", stage):
            return (self.stage1_steps + step) * self.tokens_per_step
        return None


FAMILIES = {
    **{
        f"pythia-{size}{variant}": PublishedSeries(f"EleutherAI/pythia-{size}{variant}", 2_097_152, prefers_shards=True)
        for size in PYTHIA_SIZES
        for variant in ("", "-deduped")
    },
    "olmo-2-1b": PublishedSeries("allenai/OLMo-2-0425-1B", 2_097_152, stage1_steps=1_907_359),
    "olmo-2-7b": PublishedSeries("allenai/OLMo-2-1124-7B", 4_194_304, stage1_steps=928_646),
    "smollm2-135m": PublishedSeries("HuggingFaceTB/SmolLM2-135M-intermediate-checkpoints", 1_048_576),
    "tulu-3.1-8b": PublishedSeries(
        "allenai/Llama-3.1-Tulu-3.1-8B",
        None,
        stage="rlvr",
        earlier_stages=(
            ("base", "meta-llama/Llama-3.1-8B"),
            ("sft", "allenai/Llama-3.1-Tulu-3-8B-SFT"),
            ("dpo", "allenai/Llama-3.1-Tulu-3-8B-DPO"),
        ),
    ),
}


def published_series_named(name: str) -> PublishedSeries | None:
    """Return the family with this short name or repository name (without its owner), or None."""
    by_repo = {family.repo.partition("/")[2].lower(): family for family in FAMILIES.values()}
    return (FAMILIES | by_repo).get(name.lower())


def published_series_of(repo: str) -> PublishedSeries:
    """Return the family of a repository. An unknown repository gets one with no token counts."""
    by_repo = {family.repo.lower(): family for family in FAMILIES.values()}
    return by_repo.get(repo.lower(), PublishedSeries(repo, None))
