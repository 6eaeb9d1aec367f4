"""phasetrace shows what training does to a language model that the loss curve hides."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from phasetrace.version import __version__ as __version__

if TYPE_CHECKING:
    from phasetrace.analysis.phases import find_phases
    from phasetrace.analysis.stage_changes import compare_stages
    from phasetrace.checkpoints.series import checkpoints
    from phasetrace.data.examples import Examples
    from phasetrace.data.formats.features import read_features
    from phasetrace.errors import PhasetraceError, PhasetraceWarning
    from phasetrace.grading.equivalence import answers_match
    from phasetrace.ingest.grade import grade
    from phasetrace.integrations.callback import MeasureCallback
    from phasetrace.integrations.for_trl import ForTRL
    from phasetrace.integrations.for_verl import ForVerl
    from phasetrace.measures.behaviour.ablation import Ablation
    from phasetrace.measures.behaviour.accuracy import Accuracy
    from phasetrace.measures.behaviour.forecast import Forecast
    from phasetrace.measures.behaviour.intervention import Intervention
    from phasetrace.measures.behaviour.loss import Loss
    from phasetrace.measures.behaviour.win_rate import WinRate
    from phasetrace.measures.corpus.alignment import Alignment
    from phasetrace.measures.geometry.geometry import Geometry
    from phasetrace.models.from_scratch import Scratch
    from phasetrace.models.judges import Judge
    from phasetrace.models.lm import LM
    from phasetrace.models.remote.server import Server
    from phasetrace.models.remote.server_command import ServerCommand
    from phasetrace.ngram.building import build_index
    from phasetrace.ngram.index import NgramIndex
    from phasetrace.ngram.web import InfiniGramAPI
    from phasetrace.outputs.tables import export_rows
    from phasetrace.recipes.framework.reproduce import reproduce
    from phasetrace.report.page import write_report
    from phasetrace.report.sections.comparisons import compare_checkpoints
    from phasetrace.report.sections.correlations import correlate
    from phasetrace.report.sections.forecasts import readiness
    from phasetrace.runs.records import Checkpoint, Measurement
    from phasetrace.runs.run import Run
    from phasetrace.runs.tracker_sync import Mirror
    from phasetrace.stats.geometry.covariance import Covariance
    from phasetrace.stats.geometry.spectrum import Spectrum
    from phasetrace.stats.geometry.summary import spectrum_rows
    from phasetrace.stats.pass_at_k import pass_at_k
    from phasetrace.sweep.trace import plan_trace, trace
    from phasetrace.tasks.builtin.multiplication import Multiplication
    from phasetrace.tasks.builtin.parity import Parity
    from phasetrace.tasks.builtin.problem_file import Problems
    from phasetrace.tasks.catalogue import load_task
    from phasetrace.tasks.problem import Grade, Problem
    from phasetrace.tasks.task import Task
    from phasetrace.training.objectives.dpo import DPO
    from phasetrace.training.objectives.policy_gradient import GRPO, REINFORCE
    from phasetrace.training.objectives.rank_penalty import RankPenalty
    from phasetrace.training.objectives.star import STaR
    from phasetrace.training.objectives.supervised import NTP, SFT
    from phasetrace.training.options import LoRA
    from phasetrace.training.train import train

__all__ = [
    "DPO",
    "GRPO",
    "LM",
    "NTP",
    "REINFORCE",
    "SFT",
    "Ablation",
    "Accuracy",
    "Alignment",
    "Checkpoint",
    "Covariance",
    "Examples",
    "ForTRL",
    "ForVerl",
    "Forecast",
    "Geometry",
    "Grade",
    "InfiniGramAPI",
    "Intervention",
    "Judge",
    "LoRA",
    "Loss",
    "MeasureCallback",
    "Measurement",
    "Mirror",
    "Multiplication",
    "NgramIndex",
    "Parity",
    "PhasetraceError",
    "PhasetraceWarning",
    "Problem",
    "Problems",
    "RankPenalty",
    "Run",
    "STaR",
    "Scratch",
    "Server",
    "ServerCommand",
    "Spectrum",
    "Task",
    "WinRate",
    "answers_match",
    "build_index",
    "checkpoints",
    "compare_checkpoints",
    "compare_stages",
    "correlate",
    "export_rows",
    "find_phases",
    "grade",
    "load_task",
    "pass_at_k",
    "plan_trace",
    "read_features",
    "readiness",
    "reproduce",
    "spectrum_rows",
    "trace",
    "train",
    "write_report",
]

# Names are imported on first use, so that work without a model never waits for torch.
_HOMES = {
    "Ablation": "measures.behaviour.ablation",
    "Accuracy": "measures.behaviour.accuracy",
    "Alignment": "measures.corpus.alignment",
    "Checkpoint": "runs.records",
    "Covariance": "stats.geometry.covariance",
    "DPO": "training.objectives.dpo",
    "Examples": "data.examples",
    "ForTRL": "integrations.for_trl",
    "ForVerl": "integrations.for_verl",
    "Forecast": "measures.behaviour.forecast",
    "GRPO": "training.objectives.policy_gradient",
    "Geometry": "measures.geometry.geometry",
    "Grade": "tasks.problem",
    "InfiniGramAPI": "ngram.web",
    "Intervention": "measures.behaviour.intervention",
    "Judge": "models.judges",
    "LM": "models.lm",
    "LoRA": "training.options",
    "Loss": "measures.behaviour.loss",
    "MeasureCallback": "integrations.callback",
    "Measurement": "runs.records",
    "Mirror": "runs.tracker_sync",
    "Multiplication": "tasks.builtin.multiplication",
    "NTP": "training.objectives.supervised",
    "NgramIndex": "ngram.index",
    "Parity": "tasks.builtin.parity",
    "PhasetraceError": "errors",
    "PhasetraceWarning": "errors",
    "Problem": "tasks.problem",
    "Problems": "tasks.builtin.problem_file",
    "REINFORCE": "training.objectives.policy_gradient",
    "RankPenalty": "training.objectives.rank_penalty",
    "Run": "runs.run",
    "SFT": "training.objectives.supervised",
    "STaR": "training.objectives.star",
    "Scratch": "models.from_scratch",
    "Server": "models.remote.server",
    "ServerCommand": "models.remote.server_command",
    "Spectrum": "stats.geometry.spectrum",
    "Task": "tasks.task",
    "WinRate": "measures.behaviour.win_rate",
    "answers_match": "grading.equivalence",
    "build_index": "ngram.building",
    "checkpoints": "checkpoints.series",
    "compare_checkpoints": "report.sections.comparisons",
    "compare_stages": "analysis.stage_changes",
    "correlate": "report.sections.correlations",
    "export_rows": "outputs.tables",
    "find_phases": "analysis.phases",
    "grade": "ingest.grade",
    "load_task": "tasks.catalogue",
    "pass_at_k": "stats.pass_at_k",
    "plan_trace": "sweep.trace",
    "read_features": "data.formats.features",
    "readiness": "report.sections.forecasts",
    "reproduce": "recipes.framework.reproduce",
    "spectrum_rows": "stats.geometry.summary",
    "trace": "sweep.trace",
    "train": "training.train",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'phasetrace' has no attribute {name!r}")
    return getattr(import_module(f"phasetrace.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
