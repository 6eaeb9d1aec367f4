"""`phasetrace index`: an n-gram index of a corpus."""

from pathlib import Path
from typing import Annotated

from phasetrace.cli.options import Json, argument, option
from phasetrace.cli.output import print_json, print_table
from phasetrace.console import Table, byte_size


def index(
    corpus: Annotated[list[str], argument("CORPUS...", "Files, folders or hub data sets. Each row is a document.")],
    tokenizer: Annotated[str, option("--tokenizer NAME", "A hub name, a model's folder, a run or a tokenizer.json.")],
    out: Annotated[Path, option("--out DIR", "The index's folder. An existing index is resumed, checked or repaired.")],
    memory: Annotated[str, option("--memory SIZE", "The most memory to use. More gives fewer shards.")] = "4GB",
    shard_tokens: Annotated[int | None, option("--shard-tokens N", "The most tokens to put in one shard.")] = None,
    column: Annotated[str | None, option("--column NAME", "The column that holds the texts.")] = None,
    json: Json = False,
) -> None:
    """Index a corpus, so that any phrase can be counted in it.

    `find`, `align` and `evaluate --index` read the index. It is a suffix array in infini-gram's format, in pieces
    called shards that each fit in memory.

    Examples:
        phasetrace index corpus --tokenizer out/my-training/checkpoint-500 --out indexes/mine
    """
    from phasetrace.ngram.building import build_index

    # As paths, so that a misspelt name is never taken for a text to index.
    paths = list(map(Path, corpus))
    built = build_index(paths, tokenizer, out, memory=memory, shard_tokens=shard_tokens, column=column)
    description = built.describe()
    counts = {name: description[name] for name in ("documents", "tokens", "shards")}
    size = sum(file.stat().st_size for file in out.expanduser().rglob("*") if file.is_file())
    if json:
        print_json([{"index": str(out), "tokenizer": built.tokenizer, **counts, "bytes": size}])
        return
    cells = [str(out), str(built.tokenizer), *(f"{count:,}" for count in counts.values()), byte_size(size)]
    print_table(Table(["Index", "Tokenizer", "Documents", "Tokens", "Shards", "Size"], [cells]))
