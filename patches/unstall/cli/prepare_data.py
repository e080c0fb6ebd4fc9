import shlex
from pathlib import Path

import click

from unstall.cli import HELP_FLAGS
from unstall.errors import UnstallError
from unstall.train.corpus import Tokenizer, convert

_FILE = click.Path(readable=False)  # checked by `convert`: a missing file is bad input, and no wrong flag


@click.command("prepare-data", context_settings=HELP_FLAGS)
@click.argument("inputs", nargs=-1, required=True, type=_FILE)
@click.option("--output", required=True, metavar="PREFIX", help="Write PREFIX.bin and PREFIX.idx.")
@click.option("--format", "file_format", type=click.Choice(["text", "jsonl"]), help="By default, from the file name.")
@click.option("--json-key", default="text", show_default=True, help="The field that holds the text.")
@click.option("--tokenizer-library", "library", default="byte-level", show_default=True, help="As in model.tokenizer.")
@click.option("--tokenizer-type", "type", help="For example GPT2BPETokenizer, with the library megatron.")
@click.option("--tokenizer-model", "model", type=_FILE, help="For sentencepiece.")
@click.option("--vocab-file", type=_FILE)
@click.option("--merge-file", type=_FILE)
def prepare_data(inputs: tuple[str, ...], output: str, file_format: str | None, json_key: str, **choice: str) -> None:
    """Turn text or JSON Lines, one document to a line, into Megatron's .bin and .idx."""
    tokenizer = Tokenizer(**choice)
    try:
        documents, tokens = convert([Path(name) for name in inputs], output, tokenizer, file_format, json_key)
    except UnstallError as error:
        raise click.ClickException(str(error)) from None
    overrides = [f'model.data.data_prefix=["{Path(output)}"]', *tokenizer.overrides()]
    click.echo(f"Wrote {documents:,} documents and {tokens:,} tokens. Train on them with:\n  {shlex.join(overrides)}")
