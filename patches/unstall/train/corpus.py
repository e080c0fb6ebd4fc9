"""Write documents as a Megatron .bin and .idx, with NeMo's own tokenizers and writer."""

import importlib.util
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from unstall.device.lazy_torch import torch
from unstall.errors import UnstallError
from unstall.train import install
from unstall.train.documents import read_documents


@dataclass(frozen=True)
class Tokenizer:
    """The fields are those of `model.tokenizer` in a training config."""

    library: str = "byte-level"
    type: str | None = None
    model: str | None = None
    vocab_file: str | None = None
    merge_file: str | None = None

    def load(self) -> Any:
        if _has_nlp_collection():
            from nemo.collections.nlp.modules.common.tokenizer_utils import get_nmt_tokenizer
        else:
            from nemo.collections.common.tokenizers.tokenizer_utils import get_nmt_tokenizer

        try:
            return get_nmt_tokenizer(self.library, self.type, self.model, self.vocab_file, self.merge_file)
        except (ValueError, OSError, RuntimeError) as error:
            raise UnstallError(f"NeMo cannot load the {self.library} tokenizer: {error}") from None

    def files(self) -> list[Path]:
        return [Path(name) for name in (self.model, self.vocab_file, self.merge_file) if name]

    def overrides(self) -> list[str]:
        return [f"model.tokenizer.{key}={value}" for key, value in vars(self).items() if value]


def convert(
    inputs: Sequence[Path], output: str | Path, tokenizer: Tokenizer, file_format: str | None, json_key: str
) -> tuple[int, int]:
    """Returns the counts of documents and tokens."""
    if os.path.basename(output) in ("", ".", ".."):
        example = os.path.join(output, "corpus")
        raise UnstallError(f"--output {output} is a folder. Add a name for the .bin and .idx, as in {example}.")
    for path in [*inputs, *tokenizer.files()]:
        if not path.exists() or path.is_dir():
            raise UnstallError(f"{path} {'is a folder. Name its files' if path.is_dir() else 'does not exist'}.")
    prefix = Path(output)
    for file in _files(prefix):
        # NeMo caches sample indexes under the prefix's name, and would apply the old ones to new data.
        if file.exists():
            raise UnstallError(f"{file} exists. Choose another --output, or delete it and its *_indexmap_* files.")
    install.require_nemo()
    install.allow_import_without_gpu()
    loaded = tokenizer.load()
    with tqdm(total=sum(path.stat().st_size for path in inputs), unit="B", unit_scale=True, desc="Tokenizing") as bar:
        documents = (text for path in inputs for text in read_documents(path, file_format, json_key, bar.update))
        return _write(documents, prefix, loaded)


def write_sample_corpus(prefix: Path) -> None:
    """The language reference that comes with Python, a paragraph to a document. Ranks may do this side by side."""
    if not all(path.exists() for path in _files(prefix)):
        from pydoc_data.topics import topics

        paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
        _write(filter(None, dict.fromkeys(paragraphs)), prefix, Tokenizer().load())


def _files(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def _has_nlp_collection() -> bool:
    """NeMo dropped it after 2.5."""
    return importlib.util.find_spec("nemo.collections.nlp") is not None


def _builder(data: Path, vocab_size: int) -> Any:
    if _has_nlp_collection():
        from nemo.collections.nlp.data.language_modeling.megatron.indexed_dataset import make_builder

        return make_builder(str(data), "mmap", vocab_size=vocab_size)
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    return IndexedDatasetBuilder(str(data), DType.optimal_dtype(vocab_size))


def _write(documents: Iterable[str], prefix: Path, tokenizer: Any) -> tuple[int, int]:
    if tokenizer.eos_id is None or tokenizer.eos_id < 0:
        raise UnstallError("the tokenizer has no end-of-text token to put between documents. Choose another.")
    document_count = token_count = 0
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place at the end, so a failure leaves no half-written corpus.
        with tempfile.TemporaryDirectory(dir=prefix.parent, prefix=".partial-") as folder:
            data, index = _files(Path(folder, "corpus"))
            builder = _builder(data, tokenizer.vocab_size)
            for text in documents:
                tokens = [*tokenizer.text_to_ids(text), tokenizer.eos_id]
                builder.add_item(torch.tensor(tokens))
                builder.end_document()
                document_count, token_count = document_count + 1, token_count + len(tokens)
            if not document_count:
                raise UnstallError("the input holds no text.")
            builder.finalize(str(index))
            for finished, output in zip((data, index), _files(prefix), strict=True):
                os.replace(finished, output)
    except OSError as error:
        raise UnstallError(f"cannot write {prefix}.bin: {error.strerror}. Choose a place that is writable.") from None
    return document_count, token_count
