"""A reproduction's table of claims, and its figures."""

from collections import Counter

from phasetrace.console import Table, counted, duration, listed
from phasetrace.report.charts.line_figures import figure_chart
from phasetrace.report.charts.vega_lite import Chart
from phasetrace.runs.claims import NOT_REPRODUCED, NOT_RUN, REPRODUCED, Claim, Reproduction


def verdict_text(claim: Claim) -> str:
    return claim.verdict + (f" (small analogue {claim.analogue})" if claim.analogue else "")


def claims_table(found: Reproduction) -> Table:
    rows = [[one.claim, one.paper, one.measured or "", one.rule, verdict_text(one)] for one in found.claims]
    return Table(["Claim", "Paper", "Ours", "Rule", "Verdict"], rows)


def tally(found: Reproduction) -> str:
    verdicts = Counter(one.verdict for one in found.claims)
    parts = [f"{verdicts[name]} {name}" for name in (REPRODUCED, NOT_REPRODUCED, NOT_RUN) if verdicts[name]]
    sentence = (
        f"{found.label}, in {duration(found.seconds)}: of {counted(len(found.claims), 'claim')}, {listed(parts)}."
    )
    if analogues := [one.analogue == "agrees" for one in found.claims if one.analogue]:
        sentence += f" A small analogue agrees with {sum(analogues)} of the {len(analogues)} that have one."
    return sentence


def claim_charts(found: Reproduction) -> list[Chart]:
    return [figure_chart(f"{found.label}-{at}", figure) for at, figure in enumerate(found.figures, 1)]
