"""The paragraph that says how a geometry was measured, in the words that a paper would need."""

from phasetrace import keys
from phasetrace.analysis.traces import Trace
from phasetrace.console import join_and
from phasetrace.runs.records import SAVED_FEATURES
from phasetrace.runs.storage.manifest import read_manifest

_POOLING = {
    "last": "at each text's last token",
    "mean": "averaged over each text's tokens",
    "tokens": "at every token of each text",
}
_RANKME = {
    "default": "the normalised eigenvalues, with no cap and no epsilon",
    "authors": "the top 2,048 eigenvalues, with 1e-7 added to each share",
    "reptrix": "the top 2,048 eigenvalues, with 1e-7 added to each share",
    "garrido": "the normalised singular values of the uncentred features",
}
_SITES = {
    keys.LAST: "the input of the output head",
    keys.LAST_PRENORM: "the last block's output, before the final norm",
}


def method_sentences(trace: Trace) -> list[str]:
    """Return sentences on a geometry's probe, features and formulas, and on the libraries that measured it."""
    settings, last = trace.series.settings, trace.points[-1]
    devices = join_and(sorted({point.details["device"] for point in trace.points}))
    if settings["probe"] == SAVED_FEATURES:
        sentences = [f"The features are {settings['texts']:,} rows that another program saved for each checkpoint."]
    else:
        sentences = [
            f"The probe is {settings['texts']:,} {'rows of token ids' if settings.get('token_ids') else 'texts'} from "
            f"{last.details['probe']}, cut at {settings['max_tokens']} tokens, with no EOS or chat template added.",
            f"The feature is {_SITES.get(last.headline, f'the hidden state at {last.headline}')}, "
            f"{_POOLING[settings['pooling']]}, computed in {settings['dtype']} on {devices}.",
        ]
    sentences += [
        "The covariance is centred, divided by the sample count, and in float64.",
        f"RankMe is exp of the entropy of {_RANKME[settings['convention']]}.",
    ]
    if ranks := join_and(
        sorted({"{} to {}".format(*point.alpha_window) for point in trace.points if point.alpha_window})
    ):
        sentences.append(
            f"Alpha-ReQ is the slope of ln λ on -ln rank over ranks {ranks}, each squared residual weighted by 1/rank."
        )
    outcomes = (pair for point in trace.points for pair in point.details.get("shortcuts", {}).items())
    unused = {shortcut: outcome for shortcut, outcome in outcomes if outcome != "used"}
    sentences += [f"It ran without {shortcut}, since {why.rstrip('.')}." for shortcut, why in unused.items()]
    commands = [command for command in read_manifest(trace.run)["commands"] if trace.series.id in command["series"]]
    versions = [f"{name} {version}" for command in commands for name, version in command["versions"].items()]
    return [*sentences, f"Measured with {', '.join(dict.fromkeys(versions))}."]
