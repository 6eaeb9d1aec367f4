"""Build an `LM` that samples through a server. Only the model's config and tokenizer are loaded here."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, replace
from pathlib import Path

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.file_digests import LocalFile
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.console import report_progress
from phasetrace.distributed import process_group
from phasetrace.grading.reasoning import reasoning_end
from phasetrace.models.from_files import load_from_files
from phasetrace.models.generation.sampler import Completion, SampleRequest, SamplingParams
from phasetrace.models.lm import LM
from phasetrace.models.loading import loader
from phasetrace.models.loading.adapters import merge_adapter
from phasetrace.models.loading.peft_wrapped_weights import lora_factor_names
from phasetrace.models.loading.weight_files import StoredTensors
from phasetrace.models.remote.reply_cache import fill_cache
from phasetrace.models.remote.server import (
    FIXED_FILTERS,
    MAX_STOP_STRINGS,
    CompletionRequest,
    CompletionResponse,
    Server,
)
from phasetrace.models.remote.server_command import ServerCommand
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_template import template_of
from phasetrace.models.tokenization.detokenizer import Detokenizer
from phasetrace.runs.records import Checkpoint, digest
from phasetrace.runs.storage.atomic_files import explain_write_errors
from phasetrace.runs.storage.response_cache import ResponseCache


@contextmanager
def served_model(
    files: ModelFiles,
    downloads: Downloads,
    options: LoadOptions,
    server: Server | ServerCommand,
    checkpoint: Checkpoint,
    cache_folder: Path,
) -> Iterator[tuple[LM, list[str]]]:
    """Yield an `LM` for the checkpoint that samples through `server`, and notes for the user.

    Each sample is saved in `cache_folder` as it arrives, so that an interrupted sweep does not ask for it again.
    """
    with downloads.linked_folder(files) as linked, ExitStack() as stack:
        lm = LM(*loader.load_weightless(linked, options))
        if isinstance(server, Server):
            lm.sampler = _ServerSampler(server, name := server.model_name(checkpoint), name, lm, cache_folder)
        else:
            folder = _servable_folder(files, linked, downloads, options, stack.enter_context(downloads.scratch()))
            lm.sampler = _ServerSampler(
                *stack.enter_context(server.running(folder)), checkpoint.address, lm, cache_folder
            )
        yield lm, ["Its answers were sampled by a server, whose weights and precision cannot be checked from here."]


def _servable_folder(
    files: ModelFiles, linked: Path, downloads: Downloads, options: LoadOptions, scratch: Path
) -> Path:
    """Return a folder with just the chosen weights and tokenizer: the checkpoint's own, or else `scratch`."""
    needs_merging = files.adapted or lora_factor_names(StoredTensors(linked / "model"))
    homes = {file.path.parent if isinstance(file, LocalFile) else None for file in files.files.values()}
    if not needs_merging and len(homes) == 1 and (home := homes.pop()):
        chosen = {file.name for path, file in files.files.items() if path.startswith("model/")}
        if all(path.name in chosen for path in [*home.glob("*model*.safetensors"), *home.glob("pytorch_model*.bin")]):
            return home
    with explain_write_errors(scratch):
        scratch.mkdir(parents=True)
        if needs_merging:
            lm = load_from_files(files, downloads, replace(options, device="cpu"), to_train=True)[0]
            whole = merge_adapter(lm.model) if hasattr(lm.model, "peft_config") else lm.model
            with loader.quiet_transformers():
                for part in (whole, lm.tokenizer):
                    part.save_pretrained(scratch)
        else:
            for path in [*(linked / "model").iterdir(), *(linked / "tokenizer").iterdir()]:
                if not (scratch / path.name).exists():
                    (scratch / path.name).symlink_to(path.resolve())
    return scratch


class _ServerSampler:
    """Samples from the model that the server calls `name`.

    Samples are cached under `cache_name`, because `name` may be the path of a temporary folder.
    """

    def __init__(self, server: Server, name: str, cache_name: str, lm: LM, cache_folder: Path) -> None:
        self._cache_name = cache_name
        self._server, self._name, self._cache_folder, self._tokenizer = server, name, cache_folder, lm.tokenizer
        self._context = lm.token_limit(2**31)
        self._filters = [name for name in FIXED_FILTERS if getattr(lm.model.generation_config, name, None)]

    def completions(self, requests: Sequence[SampleRequest], rules: SamplingParams) -> list[Completion]:
        # A server would stop at a line break that begins the answer, so white space alone is looked for here.
        # Nor can it wait for the end of the reasoning.
        stops = rules.detokenizer.stops
        may_reason = bool(self._tokenizer.chat_template) and template_of(self._tokenizer).supports_reasoning
        stop = [] if stops.after_reasoning and may_reason else list(filter(str.strip, stops.strings))[:MAX_STOP_STRINGS]
        texts = {ids: self._text_of(list(ids)) for ids in {tuple(request.prompt) for request in requests}}

        def for_server(request: SampleRequest) -> CompletionRequest:
            prompt = request.prompt, texts[tuple(request.prompt)]
            lengths = request.limit, max(1, self._context - len(request.prompt))
            sampling = rules.temperature, request.key % 2**31
            return CompletionRequest(self._name, *prompt, *lengths, *sampling, rules.stop_ids, stop, self._filters)

        replies = process_group().on_main_process("asking the server", lambda: self._replies(map(for_server, requests)))
        return [self._completion(*pair, rules.detokenizer) for pair in zip(replies, requests, strict=True)]

    def _text_of(self, ids: list[int]) -> str:
        """Decode a prompt, without the BOS that the server's tokenizer will add again."""
        bare = ids[1:] if next(tokens.add_prefix(self._tokenizer, [ids[1:]])) == ids else ids
        return str(self._tokenizer.decode(bare, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _replies(self, requests: Iterable[CompletionRequest]) -> list[CompletionResponse]:
        by_key = {
            digest([index, *vars(replace(request, model=self._cache_name)).values()]): request
            for index, request in enumerate(requests)
        }
        cache = ResponseCache(self._cache_folder, set(by_key))
        concurrency = self._server.concurrency
        for done in fill_cache(cache, by_key, lambda request: astuple(self._server.complete(request)), concurrency):
            report_progress(done / len(by_key))
        return [CompletionResponse(*cache.get(key)) for key in by_key]

    def _completion(self, reply: CompletionResponse, request: SampleRequest, detokenizer: Detokenizer) -> Completion:
        """Cut a server's reply at the request's limit and first stop string, as local sampling would have."""
        limit, opening = request.limit, detokenizer.opening(request.prompt)
        text, length = (
            detokenizer.remove_hidden_tokens(reply.text),
            min(limit, reply.tokens - (reply.ended and not reply.at_stop_string)),
        )
        if reply.tokens > limit and len(ids := self._encode(text)) > limit:
            text = detokenizer.text(request.prompt, ids[:limit])
        if (end := detokenizer.stops.find_in(text, opening)) is not None:
            stop = min((string for string in detokenizer.stops.strings if text.startswith(string, end)), key=len)
            length = min(limit, reply.tokens, len(self._encode(text[:end] + stop)))
        completion = Completion(text[:end])
        completion.length, completion.finished, completion.opening = length, reply.ended or end is not None, opening
        if (reasoning_stop := reasoning_end(opening + completion)) != 0:
            reasoning = (
                length if reasoning_stop is None else len(self._encode(completion[: reasoning_stop - len(opening)]))
            )
            completion.reasoning_length = min(length, reasoning)
        return completion

    def _encode(self, text: str) -> list[int]:
        return tokens.encode_continuation(self._tokenizer, text)
