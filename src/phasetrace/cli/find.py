"""`phasetrace find`: a phrase's count in an index, and the documents that hold it."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from phasetrace.cli.options import IndexTokenizer, Json, argument, option
from phasetrace.cli.output import print_json, print_lines
from phasetrace.console import log, plural
from phasetrace.errors import warn

_SHOWN, _LISTED = 20, 10_000


def find(
    phrase: Annotated[str, argument("PHRASE", "The text to look for. Case matters, and white space does not.")],
    index: Annotated[list[Path], option("--index DIR", "The corpus's index. May be repeated.")],
    index_tokenizer: IndexTokenizer = None,
    limit: Annotated[
        int | None, option("--limit N", f"The most documents to give. Default: {_SHOWN}, or {_LISTED:,} with --json.")
    ] = None,
    json: Json = False,
) -> None:
    """Count a phrase in an indexed corpus, and show its documents.

    `phasetrace index` makes the index.

    Examples:
        phasetrace find "Who wrote Emma?" --index indexes/mine
    """
    from phasetrace.ngram.index import NgramIndex
    from phasetrace.report.sections.corpus import source_name

    most = (_LISTED if json else _SHOWN) if limit is None else limit
    found = NgramIndex.open(index, tokenizer=index_tokenizer).find(phrase, limit=most)
    documents = (
        "too many documents to count" if found.document_count is None else plural(found.document_count, "document")
    )
    summary = (
        f"It occurs {plural(found.count, 'time')}, in {documents}." if found.count else "The corpus does not hold it."
    )
    if json:
        log.info("%s", summary)
        print_json(asdict(document) | {"corpus_count": found.count} for document in found.documents)
    else:
        print_lines([summary])
        for document in found.documents:
            times = f", {document.count:,} times" if document.count > 1 else ""
            context = " ".join(f"{document.before}[[{document.match}]]{document.after}".split())
            print_lines(["", source_name(asdict(document)) + times, f"  {context}"])
    if limit is None and found.document_count != len(found.documents):
        warn(f"These are only {len(found.documents):,} of the documents. Raise --limit for more.")
