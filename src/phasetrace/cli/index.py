from pathlib import Path
from typing import Annotated

import typer

from phasetrace.cli import options
from phasetrace.cli.output import print_json, print_table
from phasetrace.console import Table, byte_size


def index(
    corpus: Annotated[
        list[str], typer.Argument(metavar="CORPUS...", help="Files, folders or hub data sets. A row is a document.")
    ],
    tokenizer: Annotated[
        str, typer.Option(metavar="NAME", help="A hub name, a model's folder, a run or a tokenizer.json.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The index to create, resume, check or mend.")],
    memory: Annotated[str, typer.Option(metavar="SIZE", help="The most to use. More gives fewer shards.")] = "4GB",
    shard_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="Keep shards smaller than memory allows.")
    ] = None,
    column: Annotated[str | None, typer.Option(metavar="NAME", help="The column that has the texts.")] = None,
    json: options.Json = False,
) -> None:
    """Index a corpus for n-gram and ∞-gram queries, in infini-gram's format."""
    from phasetrace.ngram.building import build_index
    from phasetrace.ngram.index import description_of

    # As paths, so that a misspelt name is never taken for a text to index.
    built = build_index(
        list(map(Path, corpus)), tokenizer, out, memory=memory, shard_tokens=shard_tokens, column=column
    )
    about = description_of(built)
    counts = {name: about[name] for name in ("documents", "tokens", "shards")}
    size = sum(file.stat().st_size for file in out.expanduser().rglob("*") if file.is_file())
    if json:
        print_json([{"index": str(out), "tokenizer": built.tokenizer, **counts, "bytes": size}])
        return
    cells = [str(out), str(built.tokenizer), *(f"{count:,}" for count in counts.values()), byte_size(size)]
    print_table(Table(["Index", "Tokenizer", "Documents", "Tokens", "Shards", "Size"], [cells]))
