"""Published series of checkpoints, by short name. Their revisions are listed from the hub, not from here."""

import re
from dataclasses import dataclass

PYTHIA_SIZES = ("14m", "31m", "70m", "160m", "410m", "1b", "1.4b", "2.8b", "6.9b", "12b")


@dataclass(frozen=True)
class PublishedSeries:
    """`before` lists earlier stages that are repositories of their own. Stage 2 starts after `stage1_steps`.

    `prefers_shards` says that a single weight file beside shards is known to be the stale one.
    """

    repo: str
    tokens_per_step: int | None
    stage: str | None = None
    stage1_steps: int | None = None
    before: tuple[tuple[str, str], ...] = ()
    prefers_shards: bool = False

    def tokens(self, stage: str | None, step: int) -> int | None:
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
        before=(
            ("base", "meta-llama/Llama-3.1-8B"),
            ("sft", "allenai/Llama-3.1-Tulu-3-8B-SFT"),
            ("dpo", "allenai/Llama-3.1-Tulu-3-8B-DPO"),
        ),
    ),
}


def published_series_named(name: str) -> PublishedSeries | None:
    """By short name, or by the repository's name without its owner."""
    by_repo = {family.repo.partition("/")[2].lower(): family for family in FAMILIES.values()}
    return (FAMILIES | by_repo).get(name.lower())


def published_series_of(repo: str) -> PublishedSeries:
    return next(
        (family for family in FAMILIES.values() if family.repo.lower() == repo.lower()), PublishedSeries(repo, None)
    )
