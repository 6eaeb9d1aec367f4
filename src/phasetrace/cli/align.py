"""`phasetrace align`: how closely checkpoints follow the n-gram statistics of a corpus."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from phasetrace.cli import options
from phasetrace.cli.options import task_option
from phasetrace.cli.sweep_options import SweepOptions
from phasetrace.cli.task_options import Columns
from phasetrace.errors import InputError

_corpus_option = partial(options.option, panel="Corpus")


@options.with_option_groups
def align(
    *,
    models: options.Models,
    out: options.Out,
    index: Annotated[list[Path] | None, _corpus_option("--index DIR", "The corpus's index. May be repeated.")] = None,
    index_tokenizer: options.IndexTokenizer = None,
    api: Annotated[
        str | None, _corpus_option("--api NAME", "Send the data to infini-gram's web API, as in v4_piletrain_llama.")
    ] = None,
    api_url: Annotated[str | None, _corpus_option("--api-url URL", "Use another server of that web API.")] = None,
    api_rate: Annotated[float | None, _corpus_option("--api-rate N", "API requests a second. Default: 5.")] = None,
    data: Annotated[
        str | None, task_option("--data SOURCE", "Questions with answers, or texts. Default: TriviaQA.")
    ] = None,
    limit: Annotated[int, task_option("--limit N", "Sample N rows of the data.")] = 20_000,
    prompt: Annotated[
        str | None, task_option("--prompt TEXT", "The prompt template. Default: 'Question: {question} Answer:'.")
    ] = None,
    columns: Columns = None,
    context_words: Annotated[int, task_option("--context-words N", "How many words of a text are its context.")] = 32,
    continuation_words: Annotated[int, task_option("--continuation-words N", "How many further words to score.")] = 4,
    name: Annotated[str, task_option("--name NAME", "Store the results under this name, beside others.")] = "alignment",
    texts: options.AlsoGeometry = None,
    sweep: SweepOptions,
) -> None:
    """Measure how closely checkpoints follow the word counts of a corpus.

    The ∞-gram predicts a token from what follows the longest match of its context in the corpus. The result, Mem∞, is
    the rank correlation between the likelihoods that it and the model give to the same answers. `phasetrace index`
    makes the index that this needs.

    Examples:
        phasetrace align out/my-training --index indexes/mine --data qa.jsonl --out runs/mine
    """
    if bool(index) == bool(api):
        raise InputError("Name either an --index, which `phasetrace index` builds, or one of the web API's with --api.")
    connection: dict[str, Any] = {"url": api_url, "requests_per_second": api_rate}
    connection = {key: value for key, value in connection.items() if value is not None}
    if connection and not api:
        raise InputError("--api-url and --api-rate go with --api.")
    settings: dict[str, Any] = {"context_words": context_words, "continuation_words": continuation_words}
    settings["columns"] = options.parse_pairs(columns, "--column", "question=query") or None
    settings["prompt"] = prompt and options.unescape_newlines(prompt)

    def make_measures() -> list[Any]:
        from phasetrace import Alignment, Geometry, InfiniGramAPI, NgramIndex

        corpus = (
            InfiniGramAPI(api, tokenizer=index_tokenizer, **connection)
            if api
            else NgramIndex.open(index or [], tokenizer=index_tokenizer)
        )
        return [Alignment(corpus, data, limit=limit, name=name, **settings), *([Geometry(texts)] if texts else [])]

    sweep.run(models, out, make_measures)
