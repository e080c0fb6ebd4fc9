"""A frame that has been recorded or printed. A stack is a tuple of them, innermost first."""

from functools import lru_cache
from typing import NamedTuple

from unstall.frames.owner import Owner, owner_of_file


class Frame(NamedTuple):
    function: str
    file: str = ""
    line: int = 0

    @property
    def is_python(self) -> bool:
        return self.file.endswith((".py", ">"))


Frames = tuple[Frame, ...]


def is_users(frame: Frame) -> bool:
    return frame.is_python and owner_of_file(frame.file) is Owner.USER


def frame_text(frame: Frame) -> str:
    """`function (file:line)`, without the parts that are not known."""
    place = f"{frame.file}:{frame.line}" if frame.line else frame.file
    return f"{frame.function} ({place})" if frame.file else frame.function


@lru_cache(maxsize=1 << 12)
def shared(frames: Frames) -> Frames:
    """One object for equal stacks, of which a large job has thousands."""
    return frames
