from pathlib import Path
from typing import Annotated, Any

from phasetrace.cli import options, task_options
from phasetrace.cli.options import corpus_option, data_option
from phasetrace.cli.sweep_options import SweepOptions
from phasetrace.errors import InputError


@options.grouped
def align(
    sweeping: SweepOptions,
    models: options.Models,
    out: options.Out,
    index: Annotated[
        list[Path] | None, corpus_option(metavar="DIR", help="An index of the corpus. Several count as one.")
    ] = None,
    index_tokenizer: Annotated[
        str | None, corpus_option(metavar="NAME", help="The tokenizer of an index that infini-gram built.")
    ] = None,
    api: Annotated[
        str | None,
        corpus_option(metavar="NAME", help="Send the data to infini-gram's web API instead, as in v4_piletrain_llama."),
    ] = None,
    api_url: Annotated[str | None, corpus_option(metavar="URL", help="Another server of that API.")] = None,
    api_rate: Annotated[float | None, corpus_option(metavar="N", help="Requests a second. Default: 5.")] = None,
    data: Annotated[
        str | None, data_option(metavar="SOURCE", help="Questions with answers, or texts. Default: TriviaQA.")
    ] = None,
    limit: Annotated[int, data_option(metavar="N", help="Use a sample of N rows.")] = 20_000,
    prompt: Annotated[str | None, data_option(metavar="TEXT", help="Default: 'Question: {question} Answer:'.")] = None,
    columns: Annotated[
        list[str] | None, data_option("--column", metavar="OURS=YOURS", help="As in question=query, or text=article.")
    ] = None,
    context_words: Annotated[int, data_option(metavar="N", help="Of each text, the words that are context.")] = 32,
    continuation_words: Annotated[int, data_option(metavar="N", help="The words after those that are scored.")] = 4,
    name: Annotated[
        str, data_option("--name", metavar="NAME", help="Keep this alignment beside others, under this name.")
    ] = "alignment",
    texts: options.AlsoGeometry = None,
) -> None:
    """Measure how far a series of checkpoints agrees with a corpus's ∞-gram statistics."""
    if bool(index) == bool(api):
        raise InputError("Name either an --index, which `phasetrace index` builds, or one of the web API's with --api.")
    connection: dict[str, Any] = {"url": api_url, "requests_per_second": api_rate}
    connection = {key: value for key, value in connection.items() if value is not None}
    if connection and not api:
        raise InputError("--api-url and --api-rate go with --api.")
    renamed = task_options.pairs_of(columns or [], "--column", "question=query") or None

    def measures() -> list[Any]:
        from phasetrace.measures.corpus.alignment import Alignment
        from phasetrace.measures.geometry.geometry import Geometry
        from phasetrace.ngram.index import NgramIndex
        from phasetrace.ngram.web import InfiniGramAPI

        corpus = (
            InfiniGramAPI(api, tokenizer=index_tokenizer, **connection)
            if api
            else NgramIndex.open(index or [], tokenizer=index_tokenizer)
        )
        words: dict[str, Any] = {"context_words": context_words, "continuation_words": continuation_words}
        asked = prompt and task_options.unescaped(prompt)
        alignment = Alignment(corpus, data, limit=limit, prompt=asked, columns=renamed, name=name, **words)
        return [alignment, *([Geometry(texts)] if texts else [])]

    sweeping.run_behaviour(models, measures, out)
