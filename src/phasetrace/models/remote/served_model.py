"""A model whose answers are sampled by a server. Only its config and tokenizer are read here."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, replace
from pathlib import Path

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.file_digests import LocalFile
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.console import log, report_progress
from phasetrace.data.http import as_they_arrive
from phasetrace.distributed import process_group
from phasetrace.grading.reasoning import reasoning_end
from phasetrace.models.generation.sampler import Completion, Request, Rules
from phasetrace.models.lm import LM, load_from_files
from phasetrace.models.loading import loader
from phasetrace.models.loading.adapters import merged
from phasetrace.models.loading.peft_wrapped_weights import is_wrapped
from phasetrace.models.remote.server import LASTING_FILTERS, MOST_STOPS, CompletionRequest, CompletionResponse, Server
from phasetrace.models.remote.server_command import ServerCommand
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_template import template_of
from phasetrace.models.tokenization.detokenizer import Detokenizer
from phasetrace.runs.records import Checkpoint, digest
from phasetrace.runs.storage.atomic_files import writing
from phasetrace.runs.storage.cache import Cache


@contextmanager
def served(
    files: ModelFiles,
    downloads: Downloads,
    options: LoadOptions,
    server: Server | ServerCommand,
    checkpoint: Checkpoint,
    drawn: Path,
) -> Iterator[tuple[LM, list[str]]]:
    """The folder `drawn` keeps each sample as it arrives."""
    with downloads.staged(files) as staged, ExitStack() as stack:
        lm = LM(*loader.load_weightless(staged, options))
        if isinstance(server, Server):
            lm.sampler = _ServerSampler(server, name := server._name_of(checkpoint), name, lm, drawn)
        else:
            folder = _whole_model(files, staged, downloads, options, stack.enter_context(downloads.scratch()))
            lm.sampler = _ServerSampler(*stack.enter_context(server._running(folder)), checkpoint.address, lm, drawn)
        yield lm, ["Its answers were sampled by a server, whose weights and precision cannot be checked from here."]


def _whole_model(files: ModelFiles, staged: Path, downloads: Downloads, options: LoadOptions, scratch: Path) -> Path:
    """One folder with the weights and the tokenizer, which is the checkpoint's own if that has just those."""
    needs_merging = files.adapted or is_wrapped(staged / "model")
    homes = {file.path.parent if isinstance(file, LocalFile) else None for file in files.files.values()}
    if not needs_merging and len(homes) == 1 and (home := homes.pop()):
        chosen = {file.name for path, file in files.files.items() if path.startswith("model/")}
        if {
            one.name for pattern in ("*model*.safetensors", "pytorch_model*.bin") for one in home.glob(pattern)
        } <= chosen:
            return home
    with writing(scratch):
        scratch.mkdir(parents=True)
        if needs_merging:
            lm = load_from_files(files, downloads, replace(options, device="cpu"), to_train=True)[0]
            whole = merged(lm.model) if hasattr(lm.model, "peft_config") else lm.model
            with loader.quiet():
                for part in (whole, lm.tokenizer):
                    part.save_pretrained(scratch)
        else:
            for path in [*(staged / "model").iterdir(), *(staged / "tokenizer").iterdir()]:
                if not (scratch / path.name).exists():
                    (scratch / path.name).symlink_to(path.resolve())
    return scratch


class _ServerSampler:
    """Samples are kept under `lasting_name`, since the server's own may be that of a passing folder."""

    def __init__(self, server: Server, name: str, lasting_name: str, lm: LM, drawn: Path) -> None:
        self._lasting_name = lasting_name
        self._server, self._name, self._drawn, self._tokenizer = server, name, drawn, lm.tokenizer
        self._context = lm.token_limit(2**31)
        self._filters = [name for name in LASTING_FILTERS if getattr(lm.model.generation_config, name, None)]

    def completions(self, requests: Sequence[Request], rules: Rules) -> list[Completion]:
        # A server would stop at a line break that begins the answer, so white space alone is looked for here.
        # Nor can it wait for the end of the reasoning.
        stops = rules.detokenizer.stops
        may_reason = bool(self._tokenizer.chat_template) and template_of(self._tokenizer).reasons
        stop = [one for one in stops.strings if one.strip() and not (stops.after_reasoning and may_reason)][:MOST_STOPS]
        texts = {ids: self._text_of(list(ids)) for ids in {tuple(one.prompt) for one in requests}}
        questions = [
            CompletionRequest(
                self._name,
                one.prompt,
                texts[tuple(one.prompt)],
                one.limit,
                max(1, self._context - len(one.prompt)),
                rules.temperature,
                one.key % 2**31,
                rules.stop_ids,
                stop,
                self._filters,
            )
            for one in requests
        ]
        replies = process_group().on_main_process("asking the server", lambda: self._replies(questions))
        return [self._completion(reply, one, rules.detokenizer) for reply, one in zip(replies, requests, strict=True)]

    def _text_of(self, ids: list[int]) -> str:
        """Without the BOS that a server's tokenizer will add again."""
        bare = ids[1:] if next(tokens.prefixed(self._tokenizer, [ids[1:]])) == ids else ids
        return str(self._tokenizer.decode(bare, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _replies(self, questions: Sequence[CompletionRequest]) -> list[CompletionResponse]:
        keys = [
            digest([at, *vars(replace(one, model=self._lasting_name)).values()]) for at, one in enumerate(questions)
        ]
        drawn = Cache(self._drawn, set(keys))
        waiting = [at for at, key in enumerate(keys) if drawn.get(key) is None]
        if done := len(keys) - len(waiting):
            log.info("  %s of %s samples are kept from before.", f"{done:,}", f"{len(keys):,}")
        for replies in as_they_arrive(self._server._ask, [questions[at] for at in waiting], self._server.concurrency):
            drawn.put_all({keys[waiting[place]]: astuple(reply) for place, reply in replies.items()})
            report_progress((done := done + len(replies)) / len(keys))
        return [CompletionResponse(*drawn.get(key)) for key in keys]

    def _completion(self, reply: CompletionResponse, request: Request, reader: Detokenizer) -> Completion:
        limit, opening = request.limit, reader.opening(request.prompt)
        text, length = reader.cleaned(reply.text), min(limit, reply.tokens - (reply.ended and not reply.at_string))
        if reply.tokens > limit and len(ids := self._encoded(text)) > limit:
            text = reader.text(request.prompt, ids[:limit])
        if (end := reader.stops.start_in(text, opening)) is not None:
            stop = min((one for one in reader.stops.strings if text.startswith(one, end)), key=len)
            length = min(limit, reply.tokens, len(self._encoded(text[:end] + stop)))
        found = Completion(text[:end])
        found.length, found.finished, found.opening = length, reply.ended or end is not None, opening
        if (thought := reasoning_end(opening + found)) != 0:
            own = length if thought is None else len(self._encoded(found[: thought - len(opening)]))
            found.reasoning_length = min(length, own)
        return found

    def _encoded(self, text: str) -> list[int]:
        return tokens.continuation(self._tokenizer, text)
