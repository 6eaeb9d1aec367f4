"""The series that `pretraining-phases` judges: small models trained here, or the published ones."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace.analysis.phases import current_trace, find_phases
from phasetrace.analysis.robustness import Variation, variations
from phasetrace.checkpoints.series import checkpoints
from phasetrace.data.examples import Examples
from phasetrace.data.records import is_hub_dataset
from phasetrace.data.seeding import seed_of
from phasetrace.distributed import process_group
from phasetrace.errors import InputError
from phasetrace.measures.behaviour.accuracy import Accuracy
from phasetrace.measures.behaviour.loss import Loss
from phasetrace.measures.corpus.alignment import Alignment
from phasetrace.measures.geometry.geometry import Geometry
from phasetrace.models.from_scratch import Scratch
from phasetrace.ngram.building import build_index
from phasetrace.ngram.corpus import Corpus
from phasetrace.ngram.index import NgramIndex
from phasetrace.ngram.web import InfiniGramAPI
from phasetrace.recipes.framework.curves import Results
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.runs.run import Run
from phasetrace.runs.storage.atomic_files import write_file
from phasetrace.settings import Count, NotNegative, Positive, ValidatedSettings
from phasetrace.stats.curves.phases import Phase
from phasetrace.sweep.trace import trace
from phasetrace.tasks.catalogue import load_task
from phasetrace.training.objectives.supervised import NTP
from phasetrace.training.train import train

CONDITIONS = {"narrow": "narrow", "repeated": "narrow, on an eighth of the text", "wide": "wide"}
_PASSAGE_WORDS = 48


@dataclass(frozen=True)
class Swept:
    """`twins` counts the stale copies among the checkpoints, which are left out."""

    results: Results
    phases: list[Phase]
    variations: list[Variation]
    twins: int = 0

    @classmethod
    def of(cls, run: Run) -> "Swept":
        trace = current_trace(run)
        return cls(Results.of(run), find_phases(run), variations(trace), sum(point.stale for point in trace.measured))


@dataclass(kw_only=True)
class Trained(ValidatedSettings):
    """The controls run on the first `control_seeds` of the seeds. Nine trainings can take two cores an hour."""

    characters: Count = 6_000_000
    probe_texts: Count = 1000
    steps: Count = 16_000
    narrow: Count = 32
    wide: Count = 64
    learning_rate: Positive = 6e-3
    # The defaults of transformers and of torch.
    init_std: Positive = 0.02
    weight_decay: NotNegative = 0.01
    checkpoints: Count = 22
    control_seeds: Count = 1


@dataclass(kw_only=True)
class Published(ValidatedSettings):
    pythia: Sequence[str] = ("1b", "1.4b", "2.8b", "6.9b", "12b")
    small_pythia: Sequence[str] = ("70m", "160m", "410m")
    olmo: Sequence[str] = ("1b", "7b")
    checkpoints: Count = 30
    probe_texts: Count = 15_000
    max_tokens: Count = 512
    questions: Count = 20_000

    def series(self) -> dict[str, str]:
        pythia = {f"pythia-{size}": f"pythia-{size}" for size in (*self.small_pythia, *self.pythia)}
        return pythia | {f"olmo-2-{size}": f"olmo-2-{size}@stage1-*" for size in self.olmo}


def published(lab: Workspace, s: Published) -> dict[str, Swept]:
    """The Pile's index is Pythia's corpus, and so is not put to OLMo."""
    measures: list[Any] = [
        Geometry(
            lab.data["probe"],
            limit=s.probe_texts,
            max_tokens=s.max_tokens,
            robustness=True,
            other_texts=[lab.data["other-probe"]],
        ),
        Loss(lab.data["probe"], limit=min(500, s.probe_texts), max_tokens=s.max_tokens),
        *(
            Accuracy(load_task(name, lab.data[name], limit=s.questions), temperatures=[0], name=name)
            for name in ("sciq", "triviaqa")
        ),
    ]
    pile = _pile(lab.data["pile-index"], lab.data["pile-tokenizer"])
    alignment = [Alignment(pile, lab.data["triviaqa"], limit=s.questions)] if pile else []
    found = {}
    for name, model in s.series().items():
        own = measures + alignment * name.startswith("pythia")
        found[name] = Swept.of(trace(checkpoints(model, count=s.checkpoints), own, lab.out(name), device=lab.device))
    return found


def _pile(index: str, tokenizer: str) -> NgramIndex | InfiniGramAPI | None:
    if index.startswith("api:"):
        return InfiniGramAPI(index.removeprefix("api:"), tokenizer=tokenizer or None)
    return NgramIndex.open(index, tokenizer=tokenizer or None) if index else None


def trained(lab: Workspace, s: Trained) -> dict[str, Swept]:
    process_group().on_main_process("the text", lambda: _keep_text(lab, s))
    cases = [(s, condition, seed) for condition in ("wide", "repeated") for seed in lab.seeds[: s.control_seeds]]
    cases += [(s, "narrow", seed) for seed in lab.seeds]
    found = lab.each(pretrain, cases)
    return {f"{condition}-{seed}": swept for (_, condition, seed), swept in zip(cases, found, strict=True)}


def pretrain(lab: Workspace, s: Trained, condition: str, seed: int) -> Swept:
    """The narrow model is also checked for robustness, and aligned with its corpus."""
    corpus, held_out = lab.out("eighth.jsonl" if condition == "repeated" else "corpus.jsonl"), lab.out("held-out.jsonl")
    width = s.wide if condition == "wide" else s.narrow
    run = train(
        Scratch("gpt_neox", layers=2, width=width, mlp=256, vocabulary=1024, init_std=s.init_std),
        NTP(Examples(corpus), batch_size=16, block_tokens=64),
        measures=[
            Geometry(held_out, max_tokens=64, robustness=condition == "narrow"),
            Loss(held_out, limit=300, max_tokens=64),
        ],
        steps=s.steps,
        learning_rate=s.learning_rate,
        weight_decay=s.weight_decay,
        schedule="cosine",
        warmup_steps=min(100, s.steps // 10),
        save_at=f"log:{s.checkpoints}",
        measure_at=f"log:{s.checkpoints}",
        seed=seed,
        device=lab.device,
        out=lab.out(condition, "seed", seed),
    )
    if condition == "narrow":
        index = build_index(corpus, run.path, lab.out("index", "seed", seed), memory="2GB")
        trace(run, Alignment(index, held_out, context_words=8), run.path, device=lab.device)
    return Swept.of(Run.open(run.path))


def _keep_text(lab: Workspace, s: Trained) -> None:
    """A stream is read once. Whole documents are held out, and cut into passages."""
    source, kept = lab.data["corpus"], lab.out("source.txt")
    if is_hub_dataset(source) and kept.exists() and kept.read_bytes() == source.encode():
        return
    kept.unlink(missing_ok=True)
    texts, size = [], 0
    for record in Corpus(source, None):
        texts.append(record.value)
        if (size := size + len(record.value)) >= s.characters:
            break
    texts = sorted(set(texts), key=seed_of)
    passages: list[str] = []
    while len(passages) < s.probe_texts and texts:
        words = texts.pop().split()
        passages += [
            " ".join(words[at : at + _PASSAGE_WORDS])
            for at in range(0, min(len(words) - 12, 4 * _PASSAGE_WORDS), _PASSAGE_WORDS)
        ]
    if len(texts) < 8:
        raise InputError(f"{source} is too small to give {s.probe_texts:,} held-out passages and a corpus.")
    for name, own in (("corpus", texts), ("eighth", texts[::8]), ("held-out", passages[: s.probe_texts])):
        write_file(lab.out(f"{name}.jsonl"), "".join(json.dumps({"text": text}) + "\n" for text in own).encode())
    write_file(kept, source.encode())
