"""Words that mark a line as worth parsing, and a fast search for them."""

import ctypes
from collections.abc import Callable, Iterable

# Every message that a reader knows holds one of these. The first kind is read however often it comes.
ESSENTIAL = b'File "|.py:|WorkNCCL|enqueued|_RANK|Thread |hread 0x|Process |Traceback|.so|) at |rank='.split(b"|")
# None may be an everyday word: a log of generated text would be parsed line by line.
OTHERS = (
    b"NCCL WARN|GroupNCCL|NCCL v|NCCL e|NCCL c|nccl|Using network|COMPLETE|Xid|NET/IB|Error|error: |Exception"
    b"|KeyboardInt|imed out|imeout|FingerPrint|ollective #|redBarrier|are the lagging|by peer|preamble"
    b"|orld_size|orld size|WORLD|allel_size|allel size|allel-size|Starting with|_backend|torch|Torch|BLOCKING"
    b"|indices|index map|dataset index|heckpoint|aving model|SIG|ignal 1|ignal: |death signal|ion signal|ught signal"
    b"|exitcode|exit code|exit status|exited |return code|terminated with|local_rank|CANCELLED|Terminating"
    b"|.fit|train_runtime|raining fin|raining com|raining is |raining has |inished train|fully finished"
    b'|_NUM_THREADS|:main] |accelerate launch|local Ray|nohup:|examples/s|died unex|"pid":|_gil"|filename"|Suspects:'
    b"|unstall: |omitted|truncated|snip|...]"
).split(b"|")


def _fastest_test() -> Callable[[bytes, bytes], object]:
    """The C library's strstr is vectorised, and several times faster than `in` for a short word in prose."""
    try:
        strstr = ctypes.CDLL(None).strstr
    except (OSError, AttributeError, TypeError):  # Windows
        return bytes.__contains__
    strstr.argtypes, strstr.restype = [ctypes.c_char_p, ctypes.c_char_p], ctypes.c_void_p
    return strstr


_holds = _fastest_test()


def cues_in(lines: Iterable[bytes], cues: Iterable[bytes]) -> dict[bytes, bytes]:
    """The lines that hold a cue, each with the first that it holds."""
    text = b"\n".join([*lines, b""])
    as_c_string = text.replace(b"\0", b"")
    found: dict[bytes, bytes] = {}
    for cue in cues:
        at = text.find(cue) if _holds(as_c_string, cue) else -1
        while at >= 0:
            end = text.find(b"\n", at)
            line = text[text.rfind(b"\n", 0, at) + 1 : end]
            # A logger's `file.py:12` is no frame.
            if cue != b".py:" or line.rstrip().endswith((b")", b")\x1b[0m")):
                found.setdefault(line, cue)
            at = text.find(cue, end)
    return found
