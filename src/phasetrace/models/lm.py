"""A causal language model with its tokenizer: the only code that knows padding, positions, layers and devices."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.file_digests import LocalFile
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles, locate
from phasetrace.checkpoints.series import Model, one_checkpoint
from phasetrace.data.messages import Prompt, text_or_messages
from phasetrace.data.seeding import seed_of
from phasetrace.distributed import process_group
from phasetrace.errors import CheckpointError, InputError, warn
from phasetrace.models.activation_edits import Edit
from phasetrace.models.context_length import context_length
from phasetrace.models.features.extractor import Extractor
from phasetrace.models.features.hidden_states import HEAD_INPUT, POOLINGS, FeatureSpec
from phasetrace.models.generation.sampler import Completion, Request, Rules, Sampler, Sampling
from phasetrace.models.loading import loader
from phasetrace.models.loading.device_map import OVERHEAD_BYTES, ModelShape, is_offloaded, spare_memory
from phasetrace.models.precision import computing_in, default_dtype, require_dtype
from phasetrace.models.scoring.prefix_sharing import token_starts
from phasetrace.models.scoring.scorer import Scorer
from phasetrace.models.self_check import SelfChecks
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_template import template_of
from phasetrace.models.tokenization.detokenizer import Detokenizer, StopStrings
from phasetrace.models.tokenization.renderer import Renderer
from phasetrace.models.tokenization.tokenizer_settings import TextFormat
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.models.tokenization.truncation import truncated
from phasetrace.runs.records import digest


class LM:
    """Wraps a Hugging Face causal model that is already in memory; `LM.load` reads one from a folder or the hub."""

    def __init__(self, model: Any, tokenizer: Any, *, batch_tokens: int | None = None) -> None:
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise InputError("Prompt-learning adapters change the input, not the weights, and are not read.")
        self.tokenizer = tokenizer
        self._batch_tokens = batch_tokens
        self.memory_limit: int | None = None
        self.offloaded_files: ModelFiles | None = None
        # In a sweep, checkpoints that share a vocabulary all follow one format, and are cut at one length.
        self._shared_tokenizer: Any = None
        self._shares_template = False
        self.shared_context_length: int | None = None
        # Whether questions are put in the chat template, once a sweep, a training or a trial has decided that.
        self.uses_chat_template: bool | None = None
        # What `load` was asked to compute in. A model that was handed over follows torch's own switches.
        self.compute_dtype: str | None = None
        self.replace_model(model)

    def text_format(self) -> TextFormat:
        return TextFormat.of(self.tokenizer, tokens.eos_ids(self.model, self.tokenizer), self.token_limit(2**31))

    def follow_format(self, format: TextFormat) -> None:
        self._shared_tokenizer = format.applied_to(self.tokenizer)
        self._shares_template = format.chat_template == digest(self.tokenizer.chat_template)

    def replace_model(self, model: Any) -> None:
        self.model = model
        self.self_checks = SelfChecks(model)
        self.extractor = Extractor(model, self._batch_tokens, self.self_checks)
        self.scorer = Scorer(model, self._batch_tokens, self.self_checks)
        self.sampler: Sampling = Sampler(model, self.self_checks)

    @classmethod
    def load(
        cls,
        source: Model,
        *,
        device: str = "auto",
        dtype: str = "auto",
        tokenizer: str | None = None,
        base: str | None = None,
        weights: str | None = None,
        trust_remote_code: bool = False,
        allow_pickle: bool = False,
        batch_tokens: int | None = None,
        memory: int | str | None = None,
    ) -> "LM":
        """Load one model or adapter. docs/checkpoints.md explains the options. Downloads stay in the hub's cache."""
        choices = (device, dtype, tokenizer, base, weights, trust_remote_code, allow_pickle, batch_tokens, memory)
        require_dtype(dtype, main := loader.choose_device(device))
        lm = load_checkpoint(source, LoadOptions(*choices))
        lm.compute_dtype = default_dtype(main) if dtype == "auto" else dtype
        return lm

    def features(
        self,
        texts: Sequence[str],
        max_tokens: int = 512,
        *,
        layer: int | str = "last",
        pooling: str = "last",
        final_norm: bool = True,
    ) -> NDArray[Any]:
        """One row a text, in the order given; with `pooling="tokens"`, one row a token, text after text.

        Layer 0 is the embeddings, layer i the output of block i, and `last` or -1 the input of the output head.
        `final_norm=False` takes the last layer before the final norm.
        """
        check_pooling(pooling)
        view = FeatureSpec(self.resolve_layer(layer, final_norm))
        own = self.extract_features(self.encode_texts(texts, max_tokens), [view], pooling)
        with computing_in(self.model, self.compute_dtype):
            rows = {index: found[view] for index, found in process_group().gather_stream("features", own)}
        return np.vstack([rows[index] for index in range(len(rows))])

    def sample(
        self,
        prompts: Sequence[Prompt],
        n: int = 8,
        temperature: float = 1.0,
        max_new_tokens: int = 64,
        seed: int = 0,
        *,
        stop: Sequence[str] = (),
    ) -> list[list[Completion]]:
        """`n` completions for each prompt, which is a text or a list of messages. Temperature 0 is greedy.

        A completion is a string that also has `ids`, `logprobs`, `finished`, `length` and `reasoning_length`. It ends
        at an EOS, at the end of the model's turn, or before the first `stop` string.
        """
        if not (n >= 1 and max_new_tokens >= 1 and 0 <= temperature < np.inf and all(stop)):
            raise InputError(
                "Sampling needs n and max_new_tokens of at least 1, a temperature of 0 or more, and no empty stop."
            )
        asked, stops = _checked_list(prompts, "prompt"), StopStrings([stop] if isinstance(stop, str) else stop)
        self.require_in_context(ids := self.renderer().prompts(asked))
        with computing_in(self.model, self.compute_dtype):
            groups = self.sample_from_ids(ids, n, temperature, max_new_tokens, int(seed), stop=stops)
        return [
            [text._without(self._space_given(prompt)) for text in group]
            for prompt, group in zip(asked, groups, strict=True)
        ]

    def _space_given(self, prompt: Prompt) -> str:
        """The space that a completion's first token spells, though the prompt or the chat template has it already."""
        if isinstance(prompt, str):
            return prompt[len(prompt.rstrip(" ")) :]
        return template_of(self.tokenizer).space_before_words

    def logprobs(
        self, prompts: Sequence[Prompt], completions: Sequence[str], temperature: float = 1.0
    ) -> list[NDArray[Any]]:
        """For each pair, the log-probability of each token of the completion, and last of the EOS that would end it."""
        asked, answers = _checked_list(prompts, "prompt"), _checked_list(completions, "completion")
        if len(asked) != len(answers) or not 0 < temperature < np.inf:
            raise InputError("Give one completion for each prompt, and a temperature above 0.")
        with computing_in(self.model, self.compute_dtype):
            return self.score_tokens(self.renderer().completions(asked, list(map(str, answers))), temperature)

    def renderer(self) -> Renderer:
        stops = tokens.stop_ids(self.model, self.tokenizer)
        if (shared := self._shared_tokenizer) is None:
            return Renderer(self.tokenizer, stops)
        following = Renderer(shared, list(dict.fromkeys([*tokens.stop_ids(self.model, shared), *stops])))
        if self._shares_template and self.tokenizer.eos_token == shared.eos_token:
            return following
        return Renderer(self.tokenizer, stops, plain=following)

    @property
    def text_tokenizer(self) -> Any:
        """The tokenizer for plain text: the model's own, unless a sweep has made it follow another checkpoint's."""
        return self.tokenizer if self._shared_tokenizer is None else self._shared_tokenizer

    def score_tokens(
        self, sequences: Sequence[Tokens], temperature: float = 1.0, together: int = 1
    ) -> list[NDArray[Any]]:
        return self._score(sequences, temperature=temperature, together=together)[0]

    def score_with_edits(self, sequences: Sequence[Tokens], edits: Sequence[Edit | None]) -> list[list[NDArray[Any]]]:
        """Under each edit of the head's input, which needs `head_detaches` unless all are None. All are finite."""
        found = self._score(sequences, edits=edits)
        if not all(np.isfinite(np.concatenate(each)).all() for each in found):
            raise CheckpointError(
                "Its logits hold NaN or infinity. Its weights may have diverged, or its dtype overflow."
            )
        return found

    def _score(self, sequences: Sequence[Tokens], **how: Any) -> list[list[NDArray[Any]]]:
        self.require_in_context([one.ids[: one.scored[-1]] for one in sequences])
        cuts = token_starts(sequences)[1:-1]
        return [np.split(flat.cpu().numpy().astype(np.float64), cuts) for flat in self.scorer.score(sequences, **how)]

    @property
    def has_separate_head(self) -> bool:
        return self.scorer.logits_of is not None

    def sample_from_ids(
        self,
        prompts: Sequence[list[int]],
        n: int,
        temperature: float,
        max_new_tokens: int,
        seed: int,
        *,
        stop: StopStrings | None = None,
        first: int = 0,
        first_prompt: int = 0,
        edits: Sequence[Edit | None] = (None,),
    ) -> list[list[Completion]]:
        """For each prompt, `n` draws from number `first` on, under each edit of the head's input in turn.

        `first_prompt` is the number of the first prompt, where they are a part of a longer list. A prompt that is
        longer than the context gets empty completions that did not finish.
        """
        self._check_ids(prompts)
        limits = [self.token_limit(len(prompt) + max_new_tokens - 1) - len(prompt) + 1 for prompt in prompts]
        draws = range(first, first + (n if temperature else 1))
        requests = [
            Request(prompt, limit, seed_of(seed, at, draw), edit)
            for at, (prompt, limit) in enumerate(zip(prompts, limits, strict=True), first_prompt)
            if limit > 0
            for edit in range(len(edits))
            for draw in draws
        ]
        heads = [partial(_edited_logits, self.scorer.logits_of, edit) for edit in edits] if any(edits) else []
        rules = Rules(
            temperature, tokens.stop_ids(self.model, self.tokenizer), Detokenizer(self.tokenizer, stop), heads
        )
        found = (text for text in self.sampler.completions(requests, rules) for _ in range(n // len(draws)))
        return [
            list(islice(found, n * len(edits))) if limit > 0 else [Completion()] * (n * len(edits)) for limit in limits
        ]

    def fit_to_context(self, sequence: Tokens, limit: int | None = None) -> Tokens:
        """Its last tokens that fit the context, or `limit`, after the BOS if it has one."""
        # The last token is scored but not read, so one more than the context fits.
        if len(sequence.ids) <= (room := (limit or self.token_limit(len(sequence.ids))) + 1):
            return sequence
        prefix = tokens.prefix_ids(self.text_tokenizer) or [self.text_tokenizer.bos_token_id]
        return sequence.last(room, len(prefix) if sequence.ids[: len(prefix)] == prefix else 0)

    def require_in_context(self, inputs: Sequence[list[int]]) -> None:
        if (longest := max(map(len, inputs))) > (context := self.token_limit(longest)):
            start = self.tokenizer.decode(max(inputs, key=len)[:20])
            raise InputError(
                f"A text of {longest:,} tokens is longer than the model's context of {context:,}: {start!r}…"
            )
        self._check_ids(inputs)

    def require_unchanged_files(self) -> None:
        """An offloaded model reads its files at every pass."""
        if self.offloaded_files:
            _require_unchanged(self.offloaded_files)

    def forward_bytes(self) -> int:
        """What its forward passes take of the machine's memory."""
        if self.model.device.type != "cpu":
            return 0
        return ModelShape.of(self.model).pass_bytes(self.extractor.budget, offloaded=is_offloaded(self.model))

    def free_host_memory(self) -> int:
        """What a measure may take of the machine's memory. About half of `OVERHEAD_BYTES` is still to come."""
        return spare_memory(self.memory_limit) - OVERHEAD_BYTES // 2

    def num_layers(self) -> int:
        if self.extractor.blocks is None:
            raise InputError("This model's list of blocks was not found, so only its last layer can be read.")
        return len(self.extractor.blocks)

    def resolve_layer(self, layer: int | str, final_norm: bool) -> int:
        if layer in ("last", -1):
            return HEAD_INPUT if final_norm else self.num_layers()
        depth = self.num_layers()
        if isinstance(layer, str) or not -depth - 1 <= layer <= depth:
            raise InputError(
                f"There is no layer {layer!r}: this model has layers 0 (the embeddings) to {depth} (last)."
            )
        return self.resolve_layer("last", final_norm) if layer == depth else layer % (depth + 1)

    def token_limit(self, max_tokens: int) -> int:
        """`max_tokens`, or the model's context length if that is shorter."""
        if max_tokens < 1:
            raise InputError(f"max_tokens must be at least 1, not {max_tokens}.")
        return min(max_tokens, context_length(self.model.config) or max_tokens)

    def shared_token_limit(self, max_tokens: int) -> int:
        """`token_limit`, or the context length of a checkpoint that the model is compared with, if that is shorter."""
        return min(self.token_limit(max_tokens), self.shared_context_length or max_tokens)

    def encode_texts(
        self, texts: Sequence[str], max_tokens: int, *, shorter_limits: Sequence[int] = (), raw_cut: bool = False
    ) -> list[list[int]]:
        """Each text's ids up to its last whole character within the limit, or with `raw_cut` up to the limit itself."""
        if isinstance(texts, str) or not (texts := list(texts)) or not all(isinstance(text, str) for text in texts):
            raise InputError("The texts must be a list of strings, with at least one in it.")
        tokenizer, limit = self.text_tokenizer, self.shared_token_limit(max_tokens)
        encoded = (
            tokens.encode(tokenizer, texts, limit) if raw_cut else truncated(tokenizer, texts, limit, shorter_limits)
        )
        if [] in encoded:
            raise InputError(f"Text {encoded.index([]) + 1} has no tokens, so it has no features. Remove it.")
        return encoded

    def extract_features(
        self, texts: Sequence[list[int]], views: Sequence[FeatureSpec], pooling: str, *, on_device: bool = False
    ) -> Iterator[tuple[int, dict[FeatureSpec, Any]]]:
        """This process's share of the texts: each one's index with its features under every view, in no fixed order.

        They are NumPy arrays, or with `on_device` tensors on the model's device.
        """
        self._check_ids(texts)
        processes = process_group()
        own = sorted(range(len(texts)), key=lambda at: -len(texts[at]))[processes.rank :: processes.world_size]
        return (
            (index, {view: rows if on_device else rows.numpy() for view, rows in found.items()})
            for index, found in (self.extractor.extract(texts, own, views, pooling, on_device) if own else ())
        )

    def _check_ids(self, texts: Sequence[list[int]]) -> None:
        vocabulary = getattr(self.model.get_input_embeddings(), "num_embeddings", None)
        if vocabulary and (largest := max(map(max, texts))) >= vocabulary:
            raise CheckpointError(
                f"Its tokenizer gives the id {largest}, but it has only {vocabulary} embeddings. Check --tokenizer."
            )


def _edited_logits(logits_of: Any, edit: Edit | None, states: Any) -> Any:
    return logits_of(states if edit is None else edit(states))


def _checked_list(items: Any, name: str) -> list[Prompt]:
    if isinstance(items, str) or not (items := list(items)):
        raise InputError(f"The {name}s must be a list, with at least one in it.")
    return [text_or_messages(item, f"Item {at}", f"the {name}") for at, item in enumerate(items, 1)]


def load_checkpoint(source: Model, options: LoadOptions, *, to_train: bool = False) -> LM:
    checkpoint = one_checkpoint(source)
    try:
        files = locate(checkpoint, options)
        with Downloads(keep=True) as downloads:
            downloads.fetch(files)
            lm, notes = load_from_files(files, downloads, options, to_train=to_train)
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint.address}: {error}") from error
    for note in [*files.notes, *notes]:
        warn(f"{checkpoint.address}: {note}")
    if not files.adapted:
        # In place of the passing folder that it was loaded from: an adapter names its base by this.
        lm.model.name_or_path = lm.model.config.name_or_path = checkpoint.source
    return lm


def load_from_files(
    files: ModelFiles, downloads: Downloads, options: LoadOptions, *, to_train: bool = False
) -> tuple[LM, list[str]]:
    with ExitStack() as on_disk:
        folder = on_disk.enter_context(downloads.staged(files))

        def scratch() -> Path:
            return on_disk.enter_context(downloads.scratch())

        model, tokenizer, notes = loader.load(folder, scratch, options, to_train=to_train)
        _require_unchanged(files)
        lm = LM(model, tokenizer, batch_tokens=options.batch_tokens)
        lm.memory_limit, lm.offloaded_files = options.memory_bytes, files if is_offloaded(model) else None
        lm.sampler = Sampler(model, lm.self_checks, lm.memory_limit)
        if lm.offloaded_files:
            weakref.finalize(model, on_disk.pop_all().close)
    return lm, notes


def load_without_weights(files: ModelFiles, options: LoadOptions, downloads: Downloads) -> LM:
    """With its tokenizer and config alone."""
    downloads.fetch(small := files.without_weights())
    with downloads.staged(small) as folder:
        return LM(*loader.load_weightless(folder, options))


def _require_unchanged(files: ModelFiles) -> None:
    if changed := [file.name for file in files.files.values() if isinstance(file, LocalFile) and file.changed()]:
        raise CheckpointError(f"Its {changed[0]} changed while it was being read. Run again once it is saved.")


def check_pooling(pooling: str) -> None:
    if pooling not in POOLINGS:
        raise InputError(f"There is no pooling {pooling!r}. Choose one of: {', '.join(POOLINGS)}.")
