"""`reproduce`: from a recipe's name to a run with its claims and figures."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from phasetrace.console import counted, listed, log
from phasetrace.distributed import process_group
from phasetrace.errors import InputError, PhasetraceError
from phasetrace.recipes.framework.catalogue import recipe_named
from phasetrace.recipes.framework.data_sources import ON_THE_HUB, sources_for
from phasetrace.recipes.framework.recipe import SCALES, Evidence, Recipe
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.report.page import write_report
from phasetrace.runs import manifest_updates
from phasetrace.runs.claims import NOT_RUN, Claim, Reproduction, read_reproductions, store_reproduction
from phasetrace.runs.records import digest
from phasetrace.runs.run import Run, open_or_create
from phasetrace.settings import plain_values, refuse_unknown

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Attempt:
    """A recipe with all that it will run with. `changes` are the settings that the user gave."""

    name: str
    recipe: Recipe
    scale: str
    settings: Any
    seeds: tuple[int, ...]
    data: dict[str, str]
    changes: dict[str, Any]

    @property
    def folder(self) -> str:
        """Changed settings get runs of their own."""
        return self.name + "-paper" * (self.scale == "paper") + f"-{digest(self.changes)[:6]}" * bool(self.changes)

    @property
    def label(self) -> str:
        """Other seeds share those runs, but never replace the claims of the seeds that were fixed beforehand."""
        usual = self.seeds == tuple(self.recipe.seeds[self.scale])
        return self.folder if usual else f"{self.folder}-seeds-{digest(self.seeds)[:6]}"

    @property
    def departures(self) -> list[str]:
        return [*self.changes, *["the number of seeds"] * (len(self.seeds) < len(self.recipe.seeds[self.scale]))]

    def judged(self, evidence: Evidence) -> Claim:
        claim = evidence.judged(self.scale, as_written=not self.departures)
        own = [name for name, source in self.data.items() if ON_THE_HUB[name] not in ("", source)]
        if own and evidence.large and claim.verdict != NOT_RUN:
            return replace(claim, rule=f"{claim.rule}; taking the data given for {listed(own, 9)} to be the paper's")
        return claim

    def described(self) -> list[str]:
        seeds = f"{counted(len(self.seeds), 'seed')}: {listed(list(map(str, self.seeds)), 5)}." * bool(self.seeds)
        data = [
            f"{name} from {Path(one).name if Path(one).is_absolute() else one}"
            for name, one in self.data.items()
            if one
        ]
        changed = f"With {listed(self.departures, 9)} changed, it counts only as an analogue." * bool(self.departures)
        return list(
            filter(
                None, [*self.recipe.describe(self.settings), seeds, f"Data: {listed(data, 9)}." * bool(data), changed]
            )
        )


def attempt_of(
    name: str,
    scale: str,
    seeds: Sequence[int] | None,
    data: Mapping[str, PathLike] | None,
    changes: Mapping[str, Any] | None,
) -> Attempt:
    if scale not in SCALES:
        raise InputError(f"The scale is laptop or paper, not {scale!r:.40}.")
    recipe = recipe_named(name)
    usual = plain_values(recipe.settings[scale])
    refuse_unknown(changes or {}, list(usual), name)
    settings = replace(recipe.settings[scale], **changes or {})
    differing = {key: value for key, value in plain_values(settings).items() if _plain(value) != _plain(usual[key])}
    chosen = tuple(recipe.seeds[scale] if seeds is None or not recipe.seeds[scale] else seeds)
    if seeds is not None and not (
        seeds and len(set(seeds)) == len(seeds) and all(isinstance(one, int) and one >= 0 for one in seeds)
    ):
        raise InputError(f"Seeds are different whole numbers, such as 0,1,2; not {list(seeds)!r:.60}.")
    sources = sources_for(recipe.data(settings), {key: os.fspath(one) for key, one in (data or {}).items()})
    return Attempt(name, recipe, scale, settings, chosen, sources, _plain(differing))


def reproduce(
    name: str,
    out: PathLike,
    *,
    scale: str = "laptop",
    seeds: Sequence[int] | None = None,
    data: Mapping[str, PathLike] | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    workers: int = 1,
) -> list[Claim]:
    """Run one recipe into the run at `out`, or resume it, and refresh the report. docs/reproduction.md lists them.

    More `workers` are processes, so a script that asks for them needs `if __name__ == "__main__":`.
    """
    return carry_out(attempt_of(name, scale, seeds, data, settings), out, device, workers).claims


def carry_out(attempt: Attempt, out: PathLike, device: str, workers: int) -> Reproduction:
    if workers < 1:
        raise InputError(f"A recipe needs at least 1 worker, not {workers}.")
    run, recipe, started = open_or_create(out), attempt.recipe, time.monotonic()
    log.info("%s: %s", attempt.label, " ".join(attempt.described()))
    processes, command = process_group(), {"recipe": attempt.label, "seeds": attempt.seeds, "data": attempt.data}
    processes.on_main_process("beginning", lambda: manifest_updates.begin(run, [], [], command))
    lab = Workspace(run.path.resolve() / "runs" / attempt.folder, attempt.seeds, attempt.data, device, workers)
    try:
        results = recipe.run(lab, attempt.settings)
    except BaseException:
        with suppress(PhasetraceError):
            manifest_updates.end(run, "interrupted")
        raise
    return processes.on_main_process("the claims", lambda: _concluded(attempt, run, results, started))


def _concluded(attempt: Attempt, run: Run, results: Any, started: float) -> Reproduction:
    recipe = attempt.recipe
    claims = list(map(attempt.judged, recipe.judge(results, attempt.settings)))
    # Finding the work done takes no time, and that is not the recipe's cost.
    seconds = max(
        [time.monotonic() - started, *(one.seconds for one in read_reproductions(run) if one.label == attempt.label)]
    )
    about = (attempt.name, attempt.label, attempt.scale, list(attempt.seeds), _plain(plain_values(attempt.settings)))
    found = Reproduction(*about, attempt.described(), seconds, claims, recipe.draw(results, attempt.settings))
    store_reproduction(run, found)
    manifest_updates.end(run, "finished")
    write_report(run)
    return found


def _plain(values: Any) -> Any:
    return json.loads(json.dumps(values, default=str))
