"""The recipe `pretraining-phases` at laptop scale: its settings, its corpus, and the small models that it trains."""

import json
from dataclasses import dataclass

from phasetrace import (
    NTP,
    Alignment,
    Examples,
    Geometry,
    Loss,
    Run,
    Scratch,
    build_index,
    trace,
    train,
)
from phasetrace.data.records import is_hub_dataset
from phasetrace.data.seeded_random import seed_of
from phasetrace.distributed import process_group
from phasetrace.errors import InputError
from phasetrace.ngram.corpus import Corpus
from phasetrace.recipes.framework.workspace import Workspace
from phasetrace.recipes.geometry.support.pretraining_series import PretrainingSeries, read_series
from phasetrace.runs.storage.atomic_files import write_file
from phasetrace.settings import Count, NotNegative, Positive, Share, ValidatedSettings

_PASSAGE_WORDS = 48
# The length of a training block, and so of the texts that are measured.
_TOKENS = 32


@dataclass(kw_only=True)
class PretrainingLaptopSettings(ValidatedSettings):
    """The settings of `pretraining-phases` at laptop scale, where a narrow model is trained with each seed."""

    characters: Count = 7_000_000
    probe_texts: Count = 1000
    steps: Count = 30_000
    narrow: Count = 32
    learning_rate: Positive = 3e-3
    # The defaults of transformers and of torch.
    init_std: Positive = 0.02
    weight_decay: NotNegative = 0.01
    # Pythia's and OLMo's value. No setting of this size is known to compress at torch's 0.999.
    adam_beta2: Share = 0.95
    checkpoints: Count = 30


def train_small_models(workspace: Workspace, settings: PretrainingLaptopSettings) -> dict[str, PretrainingSeries]:
    """Pretrain the narrow model with each seed, and return the results by their runs' names."""
    process_group().on_main_process("the text", lambda: _write_corpus(workspace, settings))
    results = workspace.map_jobs(_pretrain, [(settings, seed) for seed in workspace.seeds])
    return {f"narrow-seed-{seed}": series for seed, series in zip(workspace.seeds, results, strict=True)}


def _pretrain(workspace: Workspace, settings: PretrainingLaptopSettings, seed: int) -> PretrainingSeries:
    """Pretrain one model, check its curve for robustness, and align it with its corpus."""
    corpus, held_out = workspace.out("corpus.jsonl"), workspace.out("held-out.jsonl")
    geometry = Geometry(held_out, max_tokens=_TOKENS, robustness=True)
    run = train(
        Scratch("gpt_neox", layers=2, width=settings.narrow, mlp=256, vocabulary=1024, init_std=settings.init_std),
        NTP(Examples(corpus), batch_size=16, block_tokens=_TOKENS),
        measures=[geometry, Loss(held_out, limit=300, max_tokens=_TOKENS)],
        steps=settings.steps,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        adam_betas=(0.9, settings.adam_beta2),
        schedule="cosine",
        warmup_steps=min(100, settings.steps // 10),
        save_at=f"log:{settings.checkpoints}",
        measure_at=f"log:{settings.checkpoints}",
        **workspace.train_options("narrow", seed=seed),
    )
    index = build_index(corpus, run.path, workspace.out("index", "seed", seed), memory="2GB")
    trace(run, Alignment(index, held_out, context_words=8), run.path, device=workspace.device)
    return read_series(Run.open(run.path))


def _write_corpus(workspace: Workspace, settings: PretrainingLaptopSettings) -> None:
    """Write the training corpus and held-out passages into the workspace.

    The passages are cut from documents that are held out whole. A data set on the hub is streamed only once.
    """
    source, source_record = workspace.data["corpus"], workspace.out("source.txt")
    if is_hub_dataset(source) and source_record.exists() and source_record.read_bytes() == source.encode():
        return
    source_record.unlink(missing_ok=True)
    texts, characters = [], 0
    for record in Corpus(source, None):
        texts.append(record.value)
        if (characters := characters + len(record.value)) >= settings.characters:
            break
    texts = sorted(set(texts), key=seed_of)
    passages: list[str] = []
    while len(passages) < settings.probe_texts and texts:
        words = texts.pop().split()
        starts = range(0, min(len(words) - 12, 4 * _PASSAGE_WORDS), _PASSAGE_WORDS)
        passages += [" ".join(words[start : start + _PASSAGE_WORDS]) for start in starts]
    if len(texts) < 8:
        raise InputError(f"{source} is too small to give {settings.probe_texts:,} held-out passages and a corpus.")
    for name, rows in (("corpus", texts), ("held-out", passages[: settings.probe_texts])):
        write_file(workspace.out(f"{name}.jsonl"), "".join(json.dumps({"text": text}) + "\n" for text in rows).encode())
    write_file(source_record, source.encode())
