"""Drop-in for NeMo's megatron_gpt_pretraining.py: the same arguments, with unstall's patches on."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "patches"))  # a bare checkout needs no install

try:
    from unstall.train.pretrain import main
except ModuleNotFoundError as error:  # NeMo brings all that we need
    print(
        f"unstall: error: NeMo is not installed for {sys.executable}, or not completely ({error}). "
        "Use a NeMo 1.21 container, or run `make env` and use .venvs/nemo-1.21/bin/python.",
        file=sys.stderr,
    )
    sys.exit(2)

if __name__ == "__main__":
    main()
