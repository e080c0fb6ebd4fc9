"""Drop-in for NeMo's megatron_gpt_pretraining.py: the same arguments, with unstall's patches on."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "patches"))  # a bare checkout needs no install

from unstall.train.pretrain import main

if __name__ == "__main__":
    main()
