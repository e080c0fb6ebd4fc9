"""Turn text or JSON Lines into Megatron's .bin and .idx. The same as `unstall prepare-data`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "patches"))  # a bare checkout needs no install

from unstall.cli.prepare_data import prepare_data

if __name__ == "__main__":
    prepare_data()
