"""`LM`, a causal language model with its tokenizer. It is how the rest of phasetrace runs a model."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles
from phasetrace.checkpoints.series import ModelSource
from phasetrace.data.chat_messages import Prompt, text_or_messages
from phasetrace.data.probes.probe_texts import as_token_ids
from phasetrace.data.seeded_random import seed_of
from phasetrace.distributed import process_group
from phasetrace.errors import CheckpointError, InputError
from phasetrace.models.activation_edits import Edit
from phasetrace.models.context_length import context_length
from phasetrace.models.features.extractor import Extractor
from phasetrace.models.features.hidden_states import HEAD_INPUT, FeatureSpec, check_pooling
from phasetrace.models.generation.sampler import Completion, Sampler, SampleRequest, SamplingBackend, SamplingParams
from phasetrace.models.loading import device_map
from phasetrace.models.loading.device_map import OVERHEAD_BYTES, ModelShape, is_offloaded, spare_memory
from phasetrace.models.loading.user_loader import with_imported_loader
from phasetrace.models.long_inputs import LongInputs
from phasetrace.models.plain.adapter import as_language_model
from phasetrace.models.precision import default_dtype, require_dtype, use_compute_dtype
from phasetrace.models.scoring.lm_head import NON_FINITE_LOGITS
from phasetrace.models.scoring.prefix_sharing import token_starts
from phasetrace.models.scoring.scorer import Scorer
from phasetrace.models.self_check import SelfChecks
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_template import template_of
from phasetrace.models.tokenization.detokenizer import Detokenizer, StopStrings
from phasetrace.models.tokenization.renderer import Renderer
from phasetrace.models.tokenization.tokenizer_settings import TokenizerSettings
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.models.tokenization.truncation import encode_truncated
from phasetrace.runs.records import digest


class LM:
    """A causal language model with its tokenizer. It gives features, samples and log-probabilities.

    `LM(model, tokenizer)` wraps a model that is already in memory, and `LM.load` reads one from a folder or the hub.
    `features`, `sample` and `logprobs` take text. Measures and training use the other methods, which work on token ids.

    Args:
        model: A Hugging Face causal language model, with or without a PEFT adapter, or any module from token ids to
            logits. It is used in place, not copied.
        tokenizer: Its Hugging Face tokenizer. Without one, it takes only token ids.
        batch_tokens: The most tokens in one forward pass, padding included. The default depends on the device.

    Attributes:
        shared_context_length: The shortest context length among the checkpoints that this one is compared with.
        uses_chat_template: Whether questions are put in the chat template, or None if that is not decided yet.
        compute_dtype: The dtype that `load` was asked for. With None, the model follows torch's own switches.
        memory_limit: The bytes of host memory that the process may use, or None for all that is free.
        offloaded_files: The files that an offloaded model reads at every forward pass.
    """

    def __init__(self, model: Any, tokenizer: Any = None, *, batch_tokens: int | None = None) -> None:
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise InputError("Prompt-learning adapters change the input, not the weights, and are not read.")
        self._tokenizer, self._batch_tokens = tokenizer, batch_tokens
        self._shared_tokenizer: Any = None
        self._shares_template = False
        self.shared_context_length: int | None = None
        self.uses_chat_template: bool | None = None
        self.compute_dtype: str | None = None
        self.memory_limit: int | None = None
        self.offloaded_files: ModelFiles | None = None
        self.replace_model(as_language_model(model))

    @property
    def tokenizer(self) -> Any:
        """Its Hugging Face tokenizer. If it has none, this raises an `InputError`."""
        if self._tokenizer is None:
            raise InputError(
                "The model has no tokenizer, so it cannot read text. Give token ids, or name a Hugging Face tokenizer "
                "with tokenizer= or --tokenizer."
            )
        return self._tokenizer

    @property
    def has_tokenizer(self) -> bool:
        """Whether it can read text, and not just token ids."""
        return self._tokenizer is not None

    @property
    def vocabulary_size(self) -> int:
        """The number of token ids that it has embeddings for."""
        return len(self.model.get_input_embeddings().weight)

    @classmethod
    def load(
        cls,
        source: ModelSource,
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
        loader: Any = None,
        lm_head: str | None = None,
        blocks: str | None = None,
    ) -> "LM":
        """Load one model or adapter. What is downloaded stays in the hub's cache. docs/reference/models.md has more.

        Args:
            source: A folder, or a name on the hub such as "EleutherAI/pythia-70m@step1000". It must be one checkpoint.
            device: "auto", which picks CUDA, then MPS, then the CPU; or a torch device such as "cuda:1".
            dtype: What to compute in: "float32", "tf32", "bfloat16", "float16" or "float64". "auto" is "tf32" on a GPU
                that has it, and otherwise "float32".
            tokenizer: A folder or hub name to take the tokenizer from, instead of the checkpoint's own.
            base: For an adapter, the model to put it on, instead of the one that its config names. For a bare state
                dict, a model of the same architecture.
            weights: Which copy of the weights to read if they differ, such as "safetensors" or "safetensors-sharded".
            trust_remote_code: Whether to run Python code that comes with the checkpoint.
            allow_pickle: Whether to read a pickle that holds more than tensors, and so can run code.
            batch_tokens: The most tokens in one forward pass, padding included. The default depends on the device.
            memory: The host memory to use, in bytes or as text such as "8GB". Layers that do not fit are offloaded.
            loader: For a model of your own, a function from the path to a torch module, or `file.py:name` for one.
            lm_head: The name of that module's output head, if it is not found by structure.
            blocks: The name of its list of blocks, likewise.
        """
        # That module builds an `LM`, so it cannot be imported before this class exists.
        from phasetrace.models.from_files import load_checkpoint

        options = (device, dtype, tokenizer, base, weights, trust_remote_code, allow_pickle, batch_tokens, memory)
        require_dtype(dtype, main_device := device_map.choose_device(device))
        lm = load_checkpoint(source, with_imported_loader(LoadOptions(*options, loader, lm_head, blocks)))
        lm.compute_dtype = default_dtype(main_device) if dtype == "auto" else dtype
        return lm

    def features(
        self,
        texts: Sequence[Any],
        max_tokens: int = 512,
        *,
        layer: int | str = "last",
        pooling: str = "last",
        final_norm: bool = True,
    ) -> NDArray[Any]:
        """Return the texts' hidden states, as an array of shape (texts, width) in the order given.

        Args:
            texts: The texts, or the token ids of each.
            max_tokens: Each text is cut at its last whole character within this many tokens, or the context length.
            layer: 0 is the embeddings, i is the output of block i, and "last" or -1 is the output head's input.
            pooling: "last" takes each text's last token, and "mean" the mean over its tokens. "tokens" gives one row
                for every token, text after text.
            final_norm: Whether the last layer is read after the model's final norm, or before it.
        """
        check_pooling(pooling)
        spec = FeatureSpec(self.resolve_layer(layer, final_norm))
        share = self.extract_features(self.encode_texts(texts, max_tokens), [spec], pooling)
        with use_compute_dtype(self.model, self.compute_dtype):
            rows = {index: features[spec] for index, features in process_group().gather_stream("features", share)}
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
        """Return a list of `n` completions for each prompt.

        A completion is a string that also has `ids`, `logprobs`, `entropy`, `finished`, `length` and
        `reasoning_length`. It ends at an EOS, at the end of the model's turn, or before the first `stop` string.

        Args:
            prompts: Each is a text, or a list of messages for the chat template.
            n: The number of completions for each prompt.
            temperature: What the logits are divided by. 0 is greedy. There is no top-k or top-p.
            max_new_tokens: The most tokens in a completion. The context length also limits it.
            seed: The same seed gives the same completions, however they are batched.
            stop: Strings that end a completion, and are left out of its text.
        """
        if not (n >= 1 and max_new_tokens >= 1 and 0 <= temperature < np.inf and all(stop)):
            raise InputError(
                "Sampling needs n and max_new_tokens of at least 1, a temperature of 0 or more, and no empty stop."
            )
        prompts, stops = _checked_list(prompts, "prompt"), StopStrings([stop] if isinstance(stop, str) else stop)
        self.require_in_context(ids := self.renderer().prompts(prompts))
        with use_compute_dtype(self.model, self.compute_dtype):
            groups = self.sample_from_ids(ids, n, temperature, max_new_tokens, int(seed), stop=stops)
        spaces = map(self._space_in_prompt, prompts)
        return [[text.without_prefix(space) for text in group] for space, group in zip(spaces, groups, strict=True)]

    def logprobs(
        self, prompts: Sequence[Prompt], completions: Sequence[str], temperature: float = 1.0
    ) -> list[NDArray[Any]]:
        """Return for each completion the log-probabilities of its tokens, and last of the EOS that would end it.

        Args:
            prompts: Each is a text, or a list of messages for the chat template.
            completions: One text for each prompt.
            temperature: What the logits are divided by. It must be above 0.
        """
        prompts, texts = _checked_list(prompts, "prompt"), _checked_list(completions, "completion")
        if len(prompts) != len(texts) or not 0 < temperature < np.inf:
            raise InputError("Give one completion for each prompt, and a temperature above 0.")
        with use_compute_dtype(self.model, self.compute_dtype):
            return self.score_tokens(self.renderer().completions(prompts, list(map(str, texts))), temperature)

    # Running the model on token ids.

    def extract_features(
        self, texts: Sequence[list[int]], specs: Sequence[FeatureSpec], pooling: str, *, on_device: bool = False
    ) -> Iterator[tuple[int, dict[FeatureSpec, Any]]]:
        """Yield the index and the features of each text in this rank's share of the texts, in no fixed order.

        Args:
            texts: Each text's token ids, as `encode_texts` returns them.
            specs: The layers and cuts to read. One forward pass serves them all.
            pooling: "last", "mean" or "tokens".
            on_device: Whether to give tensors on the model's device, instead of NumPy arrays.
        """
        self._require_known_ids(texts)
        processes = process_group()
        share = sorted(range(len(texts)), key=lambda index: -len(texts[index]))[processes.rank :: processes.world_size]
        return (
            (index, {spec: rows if on_device else rows.numpy() for spec, rows in features.items()})
            for index, features in (self.extractor.extract(texts, share, specs, pooling, on_device) if share else ())
        )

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
        """Return a list of completions for each prompt: `n` under the first edit, `n` under the next, and so on.

        A prompt that is longer than the context gets empty completions that did not finish.

        Args:
            prompts: Each prompt's token ids.
            n: The number of completions for each prompt and edit.
            temperature: What the logits are divided by. 0 is greedy.
            max_new_tokens: The most tokens in a completion.
            seed: A completion's random numbers depend on this, the number of its prompt and its own number.
            stop: Strings that end a completion.
            first: The number of each prompt's first completion, for adding to those that were sampled earlier.
            first_prompt: The number of the first prompt, if these are part of a longer list.
            edits: Edits of the output head's input, where None changes nothing. Others need `has_separate_head`.
        """
        self._require_known_ids(prompts)
        limits = [self.token_limit(len(prompt) + max_new_tokens - 1) - len(prompt) + 1 for prompt in prompts]
        # Greedy completions are all alike, so one is sampled and repeated.
        draws = range(first, first + (n if temperature else 1))
        requests = [
            SampleRequest(prompt, limit, seed_of(seed, number, draw), edit)
            for number, (prompt, limit) in enumerate(zip(prompts, limits, strict=True), first_prompt)
            if limit > 0
            for edit in range(len(edits))
            for draw in draws
        ]
        stop_ids, head = tokens.stop_ids(self.model, self.tokenizer), self.scorer.head if any(edits) else None
        params = SamplingParams(temperature, stop_ids, Detokenizer(self.tokenizer, stop), edits, head)
        sampled = (text for text in self.sampler.completions(requests, params) for _ in range(n // len(draws)))
        count = n * len(edits)
        return [list(islice(sampled, count)) if limit > 0 else [Completion()] * count for limit in limits]

    def score_tokens(
        self, sequences: Sequence[Tokens], temperature: float = 1.0, together: int = 1
    ) -> list[NDArray[Any]]:
        """Return for each sequence the log-probabilities of its scored tokens.

        Args:
            sequences: Token ids, with the positions to score.
            temperature: What the logits are divided by.
            together: This many consecutive sequences, such as the two of a preference pair, share a forward pass.
        """
        return self._score(sequences, temperature=temperature, together=together)[0]

    def score_with_edits(self, sequences: Sequence[Tokens], edits: Sequence[Edit | None]) -> list[list[NDArray[Any]]]:
        """Return what `score_tokens` gives under each edit. It raises a `CheckpointError` if a value is not finite.

        Args:
            sequences: Token ids, with the positions to score.
            edits: Edits of the output head's input, where None changes nothing. Others need `has_separate_head`.
        """
        by_edit = self._score(sequences, edits=edits)
        if not all(np.isfinite(np.concatenate(logprobs)).all() for logprobs in by_edit):
            raise CheckpointError(NON_FINITE_LOGITS)
        return by_edit

    @property
    def has_separate_head(self) -> bool:
        """Whether the output head can run by itself, so that several edits of its input can share a forward pass."""
        return self.scorer.head is not None

    # Tokenizing, within the context length.

    def encode_texts(
        self, texts: Sequence[Any], max_tokens: int, *, shorter_limits: Sequence[int] = (), raw_cut: bool = False
    ) -> list[list[int]]:
        """Return each text's token ids, for `extract_features`.

        Args:
            texts: The texts, or their ids if they have them already. None may be empty.
            max_tokens: Each text is cut at its last whole character within `shared_token_limit(max_tokens)`.
            shorter_limits: Further limits at which the texts will be read, as the `cut` of a `FeatureSpec`.
            raw_cut: Whether to cut at exactly the limit, even inside a character.
        """
        texts = [] if isinstance(texts, str) else list(texts)
        if len({isinstance(text, str) for text in texts}) != 1:
            raise InputError("The texts must be a list of strings or of token ids' lists, with at least one in it.")
        if not isinstance(texts[0], str):
            rows = (as_token_ids(row, f"Text {number}") for number, row in enumerate(texts, 1))
            encoded = [list(row[: self.shared_token_limit(max_tokens)]) for row in rows]
        elif raw_cut:
            encoded = tokens.encode(self.text_tokenizer, texts, self.shared_token_limit(max_tokens))
        else:
            encoded = encode_truncated(self.text_tokenizer, texts, self.shared_token_limit(max_tokens), shorter_limits)
        if [] in encoded:
            raise InputError(f"Text {encoded.index([]) + 1} has no tokens, so it has no features. Remove it.")
        return encoded

    def renderer(self) -> Renderer:
        """Return the `Renderer` that encodes prompts, conversations and training examples for this model."""
        stop_ids = tokens.stop_ids(self.model, self.tokenizer)
        if (shared := self._shared_tokenizer) is None:
            return Renderer(self.tokenizer, stop_ids)
        shared_renderer = Renderer(shared, list(dict.fromkeys([*tokens.stop_ids(self.model, shared), *stop_ids])))
        if self._shares_template and self.tokenizer.eos_token == shared.eos_token:
            return shared_renderer
        return Renderer(self.tokenizer, stop_ids, plain=shared_renderer)

    @property
    def text_tokenizer(self) -> Any:
        """The tokenizer for plain text. It is `tokenizer`, unless `use_tokenizer_settings` was called."""
        return self.tokenizer if self._shared_tokenizer is None else self._shared_tokenizer

    def tokenizer_settings(self) -> TokenizerSettings:
        """Return the settings that decide which ids this model reads for a text, such as its BOS and its EOS."""
        return TokenizerSettings.of(self.tokenizer, tokens.eos_ids(self.model, self.tokenizer), self.token_limit(2**31))

    def use_tokenizer_settings(self, settings: TokenizerSettings) -> None:
        """Encode plain text as another checkpoint does, so that a sweep gives both the same ids.

        Args:
            settings: The `tokenizer_settings()` of a checkpoint with the same vocabulary.
        """
        self._shared_tokenizer = settings.apply_to(self.tokenizer)
        self._shares_template = settings.chat_template == digest(self.tokenizer.chat_template)

    def token_limit(self, max_tokens: int) -> int:
        """Return a number of tokens, lowered to the model's context length if that is shorter.

        Args:
            max_tokens: The number that is wanted, at least 1.
        """
        if max_tokens < 1:
            raise InputError(f"max_tokens must be at least 1, not {max_tokens}.")
        return min(max_tokens, context_length(self.model.config) or max_tokens)

    def shared_token_limit(self, max_tokens: int) -> int:
        """Return `token_limit`, lowered to `shared_context_length`, so that compared checkpoints read the same tokens.

        Args:
            max_tokens: The number that is wanted, at least 1.
        """
        return min(self.token_limit(max_tokens), self.shared_context_length or max_tokens)

    def fit_to_context(self, sequence: Tokens, limit: int | None = None) -> Tokens:
        """Return a sequence without as many of its first tokens as it takes to fit the context. A BOS is kept.

        Args:
            sequence: Token ids, with the positions to score.
            limit: The most tokens for the model to read, instead of its context length.
        """
        # The last token is scored but not read, so one more than the context fits.
        if len(sequence.ids) <= (length := (limit or self.token_limit(len(sequence.ids))) + 1):
            return sequence
        prefix = tokens.prefix_ids(self.text_tokenizer) or [self.text_tokenizer.bos_token_id]
        return sequence.last(length, len(prefix) if sequence.ids[: len(prefix)] == prefix else 0)

    def require_in_context(self, inputs: Sequence[list[int]]) -> None:
        """Raise an error if an input is longer than the context, or has an id that the model has no embedding for.

        Args:
            inputs: The token ids of each input.
        """
        if (longest := max(map(len, inputs))) > (context := self.token_limit(longest)):
            start = self.tokenizer.decode(max(inputs, key=len)[:20])
            raise InputError(
                f"A text of {longest:,} tokens is longer than the model's context of {context:,}: {start!r}…"
            )
        self._require_known_ids(inputs)

    # The model's layers, memory and files.

    def replace_model(self, model: Any) -> None:
        """Use another model with the same tokenizer, and forget what the self-checks found for the old one.

        Args:
            model: The new model, such as the old one wrapped in a LoRA adapter.
        """
        self.model, self.self_checks, long_inputs = model, SelfChecks(model), LongInputs(model)
        self.extractor = Extractor(model, self._batch_tokens, self.self_checks, long_inputs)
        self.scorer = Scorer(model, self._batch_tokens, self.self_checks, long_inputs)
        self.sampler: SamplingBackend = Sampler(model, self.memory_limit, self.self_checks, long_inputs)

    def num_layers(self) -> int:
        """Return the number of transformer blocks."""
        if self.extractor.blocks is None:
            raise InputError(
                "This model's list of blocks was not found, so only its last layer can be read. Name the list with "
                "blocks= or --blocks."
            )
        return len(self.extractor.blocks)

    def resolve_layer(self, layer: int | str, final_norm: bool) -> int:
        """Return the number by which `FeatureSpec` knows a layer that a user has named.

        Args:
            layer: "last", or a number from 0, the embeddings. A negative one counts from the end.
            final_norm: Whether the last layer is read after the model's final norm, or before it.
        """
        if layer in ("last", -1):
            return HEAD_INPUT if final_norm else self.num_layers()
        depth = self.num_layers()
        if isinstance(layer, str) or not -depth - 1 <= layer <= depth:
            raise InputError(
                f"There is no layer {layer!r}: this model has layers 0 (the embeddings) to {depth} (last)."
            )
        return self.resolve_layer("last", final_norm) if layer == depth else layer % (depth + 1)

    def forward_bytes(self) -> int:
        """Return the bytes of host memory that a forward pass takes, which is 0 for a model on a GPU."""
        if self.model.device.type != "cpu":
            return 0
        return ModelShape.of(self.model).pass_bytes(self.extractor.budget, offloaded=is_offloaded(self.model))

    def free_host_memory(self) -> int:
        """Return the bytes of host memory that a measure may take."""
        # About half of the libraries' overhead is still to come when a model has just been loaded.
        return spare_memory(self.memory_limit) - OVERHEAD_BYTES // 2

    def require_unchanged_files(self) -> None:
        """Raise a `CheckpointError` if the model is offloaded, and the files that it keeps reading have changed."""
        if self.offloaded_files:
            self.offloaded_files.require_unchanged()

    def _score(self, sequences: Sequence[Tokens], **options: Any) -> list[list[NDArray[Any]]]:
        self.require_in_context([sequence.inputs for sequence in sequences])
        by_edit, starts = self.scorer.score(sequences, **options), token_starts(sequences)
        return [np.split(logprobs.cpu().numpy().astype(np.float64), starts[1:-1]) for logprobs in by_edit]

    def _space_in_prompt(self, prompt: Prompt) -> str:
        """Return the space that a prompt or its chat template ends with. A completion's first token spells it again."""
        if isinstance(prompt, str):
            return prompt[len(prompt.rstrip(" ")) :]
        return template_of(self.tokenizer).space_before_answer

    def _require_known_ids(self, texts: Sequence[list[int]]) -> None:
        vocabulary = getattr(self.model.get_input_embeddings(), "num_embeddings", None)
        if vocabulary and (largest := max(map(max, texts))) >= vocabulary:
            raise CheckpointError(
                f"Its tokenizer gives the id {largest}, but it has only {vocabulary} embeddings. Check --tokenizer."
            )


def _checked_list(items: Any, name: str) -> list[Prompt]:
    if isinstance(items, str) or not (items := list(items)):
        raise InputError(f"The {name}s must be a list, with at least one in it.")
    return [text_or_messages(item, f"Item {number}", f"the {name}") for number, item in enumerate(items, 1)]
