"""The sentences and tables about forecasts of RL. Each prediction stands beside a naive baseline."""

from collections.abc import Sequence

from phasetrace import keys
from phasetrace.analysis.forecast.answer_formats import BY_GAP
from phasetrace.analysis.forecast.candidates import CandidateScores
from phasetrace.analysis.forecast.failures import FAILURES
from phasetrace.analysis.forecast.public_runs import PUBLIC_RUNS
from phasetrace.analysis.forecast.readiness import Readiness, earliest_ready, numbered_rows, pass_rows
from phasetrace.analysis.forecast.verdict import READY
from phasetrace.console import Table, join_and, number
from phasetrace.report.formatting import supported, with_interval, without_empty_columns
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run

ROUND_TITLES = {"accuracy": "Sampled accuracy", "share_long": "Share long", "length": "Sampled length"}
_FAILURE_WORDS = dict(zip(FAILURES, ("wrong", "right but in the wrong form", "cut off"), strict=True))


def forecast_findings(results: Sequence[Readiness]) -> list[str]:
    """Return sentences that name the earliest checkpoint that is ready, and give its verdict and the last one's."""
    chosen, sentences = earliest_ready(results), []
    # Checkpoints of different trainings have no order, so none of them is the earliest.
    is_series = len({result.checkpoint.source for result in results}) == 1 or chosen.measure != keys.ROLLOUTS
    if len(results) > 1 and chosen.verdict != READY:
        sentences.append(f"None of the {len(results)} checkpoints is known to be ready for RL.")
    elif len(results) > 1 and is_series:
        unready = sum(result.verdict != READY for result in results[results.index(chosen) :])
        caveat = f" Of the later ones, {unready} {'is' if unready == 1 else 'are'} not." if unready else ""
        sentences.append(f"The earliest checkpoint that is ready for RL is {chosen.name}.{caveat}")
    for result in dict.fromkeys([chosen, results[-1]] if is_series else results):
        outlook = _by_formats(result) + _by_public_runs(result) if result.verdict == READY else ""
        sentences.append(f"{result.name}: {result.verdict}. {result.reason}{_failures(result)}")
        sentences += [outlook.strip()] if outlook else []
    if chosen.details.get("found_by") == BY_GAP:
        sentences.append(
            f"The lengths of {chosen.name} have a gap, so answers of over {int(chosen.details['boundary']):,} "
            f"{chosen.details['length_unit']} count as long."
        )
    return sentences


def forecast_tables(results: Sequence[Readiness], run: Run | None) -> list[Table]:
    """Return the table of candidates, with the run's losses and RankMe, and details of the earliest ready one."""
    chosen = earliest_ready(results)
    formats = [
        [
            keys.parse_format(row["variant"]) or "",
            with_interval(row),
            with_interval(chosen.row("format_accuracy", row["variant"])),
        ]
        for row in chosen.rows
        if row["metric"] == "format_share"
    ]
    rounds = [
        [str(done), *(with_interval(chosen.row(metric, keys.round_variant(done))) for metric in ROUND_TITLES)]
        for done in numbered_rows(chosen, "share_long", keys.parse_round)
    ]
    tables = [
        _candidates_table(results, run),
        _groups_table(chosen),
        _pass_table(chosen),
        Table([f"Formats of {chosen.name}", "Share", "Accuracy"], formats),
        Table(["STaR round", *ROUND_TITLES.values()], rounds),
    ]
    return [table for table in tables if table.rows]


def _candidates_table(results: Sequence[Readiness], run: Run | None) -> Table:
    scores = CandidateScores(run) if run else None
    beside = [scores.of(result.checkpoint) if scores else {} for result in results]
    titles = list(dict.fromkeys(title for rows in beside for title in rows))
    k = min(max(pass_rows(result, result.variant), default=1) for result in results)
    size, lines = results[0].details["group_size"], []
    for result, others in zip(results, beside, strict=True):
        values = [result.row("accuracy", keys.GREEDY), result.row("accuracy", result.variant)]
        values += [
            result.row(keys.pass_at(k), result.variant) if k > 1 else None,
            result.row("signal", keys.group_variant(size)),
        ]
        cells = [supported(row) for row in [*values, *map(others.get, titles)]]
        forecasts = [with_interval(result.row(metric)) for metric in ("forecast_accuracy", "lead")]
        lines.append([result.name, result.verdict, *cells, *forecasts, _rounds(result.row("switch_round"))])
    header = [
        results[0].measure,
        "Verdict",
        "Greedy",
        "Sampled",
        keys.pass_at(k),
        f"Groups of {size} that teach",
        *titles,
    ]
    return without_empty_columns([*header, "After RL (range)", "Long minus short (95%)", "Switch round"], lines)


def _groups_table(result: Readiness) -> Table:
    samples, signals = result.details["samples"], numbered_rows(result, "signal", keys.parse_group)
    naive = numbered_rows(result, "signal_if_alike", keys.parse_group)
    lines = [
        [f"{size} *" if size > samples else str(size), with_interval(row), _beside(row, naive[size])]
        for size, row in signals.items()
    ]
    footnote = f"* Extrapolated from {samples} samples a problem." if max(signals, default=0) > samples else ""
    return Table(
        [f"Group size for {result.name}", "Groups that teach (95%)", "Baseline: all problems alike"], lines, footnote
    )


def _pass_table(result: Readiness) -> Table:
    samples = result.details["samples"]
    seen = result.row(keys.pass_at(samples), result.variant)
    beyond = pass_rows(result, keys.EXTRAPOLATED) if seen else {}
    lines = [[str(k), with_interval(row), _beside(row, seen) if seen else ""] for k, row in beyond.items()]
    return Table(["k", "pass@k, extrapolated (95%)", f"Baseline: {keys.pass_at(samples)}"], lines)


def _beside(row: Row, baseline: Row) -> str:
    """Return a baseline with as many digits as the forecast that it stands beside."""
    return supported(row | {"value": baseline["value"]})


def _failures(result: Readiness) -> str:
    shares = {words: row["value"] for name, words in _FAILURE_WORDS.items() if (row := result.row(name))}
    unknown = [words for words in _FAILURE_WORDS.values() if words not in shares]
    parts = [f"{share:.1%} {'are ' if not index else ''}{words}" for index, (words, share) in enumerate(shares.items())]
    caveat = f" Any that are {' or '.join(unknown)} cannot be told here, and count as wrong." if unknown else ""
    return f" Of its samples, {join_and(parts)}.{caveat}"


def _by_public_runs(result: Readiness) -> str:
    forecast, same_gain = result.row("forecast_accuracy"), result.row("same_gain_accuracy")
    if not (forecast and same_gain and (now := result.row("accuracy", result.variant))):
        return ""
    return (
        f" What {len(PUBLIC_RUNS)} public results of RL did to their problems would take the sampled accuracy of "
        f"{result.name} to {with_interval(forecast)}, depending on the budget. That range is no limit. "
        "The baselines are "
        f"{supported(now)} for no change, and {same_gain['value']:.2f} for their mean gain on every "
        "problem, which did nearly as well on runs that were left out."
    )


def _by_formats(result: Readiness) -> str:
    """Return the sentences on what shifting between long and short answers will do, if there are both."""
    better, switch, share = map(result.row, ("better_format_accuracy", "switch_round", "switch_share"))
    now = result.row("accuracy", result.variant)
    if not (better and now and result.row("lead")):
        return ""
    text = (
        f" The better format on every problem would take sampled accuracy from {supported(now)} to "
        f"{with_interval(better)}. RL can pass that, since it also improves answers within a format."
    )
    if switch and share and switch["value"]:
        text += (
            f" Greedy decoding turns long after round {_rounds(switch)}: the formats diverge at word "
            f"{result.details['parting_word']}, so that takes a long share of {number(share['value'])}."
        )
    elif switch:
        text += " Greedy decoding is long already."
    elif result.details.get("parting_word", 0) is None:
        text += " Its answers are worded too variously to say when greedy decoding turns long."
    return text


def _rounds(row: Row | None) -> str:
    if row is None:
        return ""
    high = "never" if row["high"] is None else f"{row['high']:.0f}"
    return f"{row['value']:.0f}" + ("" if row["low"] == row["high"] else f" ({row['low']:.0f} to {high})")
