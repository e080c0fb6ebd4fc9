"""The text that faulthandler writes."""

import re
import sys
from typing import Any

FRAME = r'File "([^"]{1,500})", line (\d{1,9}|\?+) in (\S{1,200})'
_FRAME = re.compile(rf"^  {FRAME}", re.MULTILINE)
_THREAD = re.compile(r"^(Current thread|Thread) 0x([0-9a-f]+).*\n((?:  .*\n?)*)", re.MULTILINE)
_ESCAPE = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")


def threads_in_dump(text: str) -> list[dict[str, Any]]:
    """As `capture.other_threads` gives them, from a dump that nobody has edited. `is_current` got the signal."""
    return [
        {
            "id": int(ident, 16),
            "name": "",
            "is_current": title != "Thread",
            "frames": [
                [_unescaped(function), _unescaped(file), int(line) if line.isdecimal() else 0]
                for file, line, function in _FRAME.findall(body)
            ],
        }
        for title, ident, body in _THREAD.findall(text)
    ]


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: chr(min(int(escape[0][2:], 16), sys.maxunicode)), text)
