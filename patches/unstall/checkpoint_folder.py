"""What a NeMo 1.x checkpoint folder holds, judged from the files alone, so that it suits what stock left too.

A checkpoint is one file, one file in each model-parallel rank's folder, or a folder of its own (a distributed one).
"""

import json
import re
import shutil
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

EXTENSION = ".ckpt"
UNFINISHED, DISCARDED, SET_ASIDE = "unfinished", "discarded", "set_aside"
_RANK_FOLDER = re.compile(r"(mp_rank|tp_rank|fsdp_shard)_\d\w*")
_STEP = re.compile(r"step=(\d+)")
_ZIP_MAGIC = b"PK\x03\x04"


@dataclass(frozen=True)
class Checkpoint:
    """One saved step, with all the files or folders that belong to it."""

    path: Path
    """As NeMo loads it, with no rank's folder."""
    parts: tuple[Path, ...]
    """Where its files, or its one folder, should be."""

    @property
    def is_last(self) -> bool:
        return without_extension(self.path).name.endswith("last")

    @property
    def step(self) -> int:
        found = _STEP.search(self.path.name)
        return int(found[1]) if found else -1

    @cached_property
    def is_whole(self) -> bool:
        return all(map(is_intact, self.parts))

    @property
    def was_being_renamed(self) -> bool:
        return any(hidden_file(part, UNFINISHED).exists() for part in self.parts)

    @property
    def written_at(self) -> float:
        return max(part.stat().st_mtime for part in self.parts)

    @property
    def placed_at(self) -> float:
        """A rename or a new link counts too."""
        return max(part.lstat().st_ctime for part in self.parts)


def scan(folder: Path) -> list[Checkpoint]:
    found, rank_folders = [], defaultdict(list)
    for entry in sorted(folder.glob("*")):
        if layout := _RANK_FOLDER.fullmatch(entry.name):
            if any(entry.glob("*")):  # an empty one may be from another layout
                rank_folders[layout[1]].append(entry)
        elif entry.suffix == EXTENSION or _is_distributed(entry):
            found.append(Checkpoint(entry, (entry,)))
    for ranks in rank_folders.values():
        for name in sorted({part.name for rank in ranks for part in rank.glob(f"*{EXTENSION}")}):
            found.append(Checkpoint(folder / name, tuple(rank / name for rank in ranks)))
    return found


def is_intact(part: Path) -> bool:
    """False only on proof. An error such as a denied read is raised, since it says nothing about the file."""
    try:
        if part.is_dir():
            return part.suffix == EXTENSION or _has_final_files(part)  # the first is another plugin's format
        with part.open("rb") as file:
            start = file.read(len(_ZIP_MAGIC))
            if _ZIP_MAGIC.startswith(start):
                zipfile.ZipFile(file)  # torch.save writes the archive's index last
            return any(start)
    except (FileNotFoundError, zipfile.BadZipFile, json.JSONDecodeError):
        return False


def without_extension(path: str | Path) -> Path:
    return Path(str(path).removesuffix(EXTENSION))


def hidden_file(path: Path, label: str) -> Path:
    """A name that none of NeMo's searches match."""
    return path.with_name(f"{path.name}.{label}")


def hidden_folder(path: Path, label: str) -> Path:
    """The same for a folder: NeMo takes every top-level one with a metric in its name for a checkpoint."""
    return path.parent / label / path.name


def set_aside(part: Path) -> Path:
    hide = hidden_folder if part.is_dir() else hidden_file
    destination, copies = hide(part, SET_ASIDE), 1
    while destination.exists():
        copies += 1
        destination = hide(part, f"{SET_ASIDE}_{copies}")
    destination.parent.mkdir(exist_ok=True)
    return part.rename(destination)


def delete_leftovers(folder: Path) -> None:
    """Delete what our own interrupted saves and removals left. None of it has a checkpoint's name."""
    name = f"*{EXTENSION}.{UNFINISHED}"
    for file in (*folder.glob(name), *folder.glob(f"*/{name}")):
        file.unlink()
    for leftover in (*folder.glob(f"{UNFINISHED}/*"), folder / DISCARDED):
        shutil.rmtree(leftover, ignore_errors=True)


def _is_distributed(entry: Path) -> bool:
    named_as_one = entry.name.endswith("-last") or _STEP.search(entry.name)
    # A user's own folder, such as an export, may have such a name too.
    return entry.is_dir() and ((entry / "common.pt").exists() or bool(named_as_one and _only_shards_in(entry)))


def _only_shards_in(folder: Path) -> bool:
    return all(entry.is_dir() or entry.name == "metadata.json" for entry in folder.iterdir())


def _has_final_files(folder: Path) -> bool:
    json.loads((folder / "metadata.json").read_bytes())  # megatron-core writes it once every rank has finished
    return (folder / "common.pt").exists()
