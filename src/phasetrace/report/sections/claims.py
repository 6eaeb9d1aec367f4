"""The table of a reproduction's claims, and the sentence that counts their verdicts."""

from collections import Counter

from phasetrace.console import Table, duration, join_and, plural
from phasetrace.runs.claims import NOT_REPRODUCED, NOT_RUN, REPRODUCED, Reproduction


def claims_table(reproduction: Reproduction) -> Table:
    """Return each claim with the paper's figure, ours, the rule that it had to meet, and the verdict."""
    rows = []
    for claim in reproduction.claims:
        verdict = f"{claim.verdict} (analogue {claim.analogue})" if claim.analogue else claim.verdict
        rows.append([claim.claim, claim.paper, claim.measured or "", claim.rule, verdict])
    return Table(["Claim", "Paper", "Ours", "Rule", "Verdict"], rows)


def claims_summary(reproduction: Reproduction) -> str:
    """Return a sentence that says how many claims got each verdict."""
    claims, verdicts = reproduction.claims, Counter(claim.verdict for claim in reproduction.claims)
    parts = join_and([f"{verdicts[name]} {name}" for name in (REPRODUCED, NOT_REPRODUCED, NOT_RUN) if verdicts[name]])
    sentence = f"{reproduction.label}, in {duration(reproduction.seconds)}: of {plural(len(claims), 'claim')}, {parts}."
    if analogues := [claim.analogue == "agrees" for claim in claims if claim.analogue]:
        sentence += f" An analogue agrees with {sum(analogues)} of the {len(analogues)} that have one."
    return sentence
