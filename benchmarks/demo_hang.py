"""The demo's job, in which one rank stops in mid-step. demo.py starts it."""

import os
from pathlib import Path

import probe
from demo import HANGING_RANK, HANGING_STEP
from injecting import faults
from injecting.callback import InjectingCallback
from injecting.injector import fail_at

if __name__ == "__main__":
    hang = InjectingCallback(fail_at(HANGING_RANK, HANGING_STEP, faults.hang, place="forward"))
    probe.run_script(Path(os.environ["PROBE_OUT"]), [hang])
