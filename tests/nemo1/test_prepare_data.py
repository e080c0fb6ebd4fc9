import bz2
import gzip
import json
import lzma
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from nemo.collections.nlp.data.language_modeling.megatron.indexed_dataset import make_dataset

from unstall.cli import main

DOCUMENTS = ["First line.", "  Zoë’s “second” \u2028 line\x0c ", "null", "42", '{"not": "json"}']  # noqa: RUF001
END_OF_TEXT = 258
CLEAN = {
    "corpus.txt": "".join(f"{text}\n" for text in DOCUMENTS),
    "corpus.jsonl": "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS),
}
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank_lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no_last_newline": lambda text: text[:-1].encode(),
    "joined_with_boms": lambda text: text.replace("\n", "\r\n\ufeff").encode("utf-8-sig"),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


def prepare(name, content, *options):
    Path(name).write_bytes(content)
    return CliRunner().invoke(main, ["prepare-data", name, "--output", "out/corpus", *options], catch_exceptions=False)


def stored():
    dataset = make_dataset("out/corpus", "mmap", skip_warmup=True)
    return [dataset[index].tolist() for index in range(len(dataset))]


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", CLEAN)
def test_nemo_reads_back_the_same_documents_however_the_file_was_saved(name, saved_as):
    result = prepare(name, SAVED_AS[saved_as](CLEAN[name]))
    assert result.exit_code == 0, result.output
    assert "Tokenizing: 100%" in result.output
    assert stored() == [[*text.encode(), END_OF_TEXT] for text in DOCUMENTS]


@pytest.mark.parametrize(
    ("bad_line", "cause"),
    [
        (b'{"text": "cut', "it is not JSON"),
        (b'["text"]', "it is not a JSON object"),
        (b'{"body": "x"}', "it has no string under 'text'. Its keys are ['body']"),
        (b'{"text": null}', "it has no string under 'text', but null"),
        (b'{"text": "a"}\0', "it holds a NUL byte"),
        pytest.param(b'{"text": "x", "a": ' + b"[" * 200_000, "its JSON is nested too deeply", id="deep"),
        (b'{"text": "caf\xe9"}', "it is not UTF-8 text"),
        (b'{"text": "\\ud83d"}', "its text holds half of a surrogate pair"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_left_behind(bad_line, cause):
    result = prepare("corpus.jsonl", b'{"text": "good"}\r\n\r\n' + bad_line)
    assert result.exit_code == 1
    assert f"corpus.jsonl, line 3: {cause}" in result.output
    assert list(Path("out").iterdir()) == []


def test_an_empty_file_is_refused():
    assert "holds no text" in prepare("corpus.txt", b"\n\n").output


def test_an_earlier_corpus_is_never_overwritten():
    prepare("first.txt", b"a")
    assert "out/corpus.bin exists" in prepare("second.txt", b"b").output
    assert stored() == [[ord("a"), END_OF_TEXT]]


def test_another_key_and_tokenizer():
    import sentencepiece

    sentences = iter(["the cat sat on the mat"] * 20)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_prefix="sp", vocab_size=14, minloglevel=2
    )
    options = ["--format=jsonl", "--json-key=body", "--tokenizer-library=sentencepiece", "--tokenizer-model=sp.model"]
    result = prepare("corpus", b'{"body": "the cat"}', *options)
    tokenizer = sentencepiece.SentencePieceProcessor("sp.model")
    assert stored() == [[*tokenizer.encode("the cat"), tokenizer.eos_id()]]
    assert "model.tokenizer.library=sentencepiece model.tokenizer.model=sp.model" in result.output


@pytest.mark.parametrize("name", ["train.jsonl-00000-of-00002", "train.jsonl.1", "c4.JSON_07.gz", "train.jsonl.txt"])
def test_a_shard_is_read_as_json(name):
    assert prepare(name, b'{"text": "a"}').exit_code == 0
    assert stored() == [[ord("a"), END_OF_TEXT]]


def test_prose_taken_from_a_json_file_is_text():
    assert prepare("wiki.jsonl.txt", b"a").exit_code == 0
    assert stored() == [[ord("a"), END_OF_TEXT]]


@pytest.mark.parametrize("content", [b'\n{"text": "a"}', b'[{"text": "a"}]', b'[\n {\n  "text": "a"\n }\n]'])
def test_json_under_a_name_that_does_not_say_is_never_tokenized_raw(content):
    result = prepare("shard_0001", content)
    assert (result.exit_code, "Give --format jsonl or --format text" in result.output) == (1, True)


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [("notes.txt", '{"text": "a"}', []), ("notes", "[1] {a}", []), ("notes", '{"a"}', ["--format=text"])],
)
def test_text_stays_text(name, text, options):
    prepare(name, text.encode(), *options)
    assert stored() == [[*text.encode(), END_OF_TEXT]]


def archived(kind):
    Path("folder").mkdir()
    Path("folder/a.txt").write_text("a")
    return Path(shutil.make_archive("packed", kind, "folder")).read_bytes()


@pytest.mark.parametrize(
    ("pack", "what"),
    [
        (lambda: bz2.compress(b"a"), "compressed with bzip2"),
        (lambda: lzma.compress(b"a"), "compressed with xz"),
        (lambda: bytes.fromhex("28b52ffd0458090000615b6e8ca9"), "compressed with zstd"),
        (lambda: archived("zip"), "a zip archive"),
        (lambda: b"Rar!\x1a\x07\x01\x00", "a RAR archive"),
        (lambda: gzip.compress(gzip.compress(b"a")), "gzipped twice"),
        (lambda: archived("gztar"), "a tar archive"),
    ],
)
def test_another_kind_of_archive_is_named(pack, what):
    result = prepare("corpus.jsonl.packed", pack())
    assert (result.exit_code, f"corpus.jsonl.packed is {what}. Unpack it" in result.output) == (1, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--output", "folder/"], "as in folder/corpus"),
        (["--output", "."], "as in ./corpus"),
        (["missing.txt"], "missing.txt does not exist"),
        (["--vocab-file", "."], ". is a folder"),
    ],
)
def test_a_wrong_path_is_bad_input(options, message):
    result = prepare("corpus.txt", b"a", *options)
    assert (result.exit_code, message in result.output) == (1, True)
    assert [path.name for path in Path().iterdir()] == ["corpus.txt"]
