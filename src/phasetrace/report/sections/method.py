"""How a trace's numbers were made, in the words that a paper would need."""

from phasetrace.analysis.traces import Trace
from phasetrace.console import listed
from phasetrace.runs.run import read_manifest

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


def method(trace: Trace) -> list[str]:
    settings, last = trace.series.settings, trace.points[-1]
    site = {"last": "the input of the output head", "last-prenorm": "the last block's output, before the final norm"}
    fits = [fit for point in trace.points if (fit := point.about()["fit"])]
    windows = listed(sorted({"{} to {}".format(*fit["window"]) for fit in fits}))
    devices = listed(sorted({point.details["device"] for point in trace.points}))
    commands = [command for command in read_manifest(trace.run)["commands"] if trace.series.id in command["series"]]
    versions = [f"{name} {version}" for command in commands for name, version in command["versions"].items()]
    outcomes = (pair for point in trace.points for pair in point.details.get("shortcuts", {}).items())
    dropped = {name: why for name, why in outcomes if why != "used"}
    sentences = [
        f"The probe is {settings['texts']:,} texts from {last.details['probe']}, cut at {settings['max_tokens']} "
        "tokens, with no EOS or chat template added.",
        f"The feature is {site.get(last.headline, f'the hidden state at {last.headline}')}, "
        f"{_POOLING[settings['pooling']]}, computed in {settings['dtype']} on {devices}. Its covariance is centred, "
        "divided by the sample count, and in float64.",
        f"RankMe is exp of the entropy of {_RANKME[settings['convention']]}.",
        f"Alpha-ReQ is the slope of ln λ on -ln rank over ranks {windows}, each squared residual weighted by 1/rank."
        * bool(fits),
        *(f"It ran without {name}, since {why.rstrip('.')}." for name, why in dropped.items()),
        f"Measured with {', '.join(dict.fromkeys(versions))}.",
    ]
    return [sentence for sentence in sentences if sentence]
