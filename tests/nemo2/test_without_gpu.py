import subprocess
import sys
from pathlib import Path


def test_data_can_be_prepared_on_a_node_with_no_gpu(plain_environment):
    Path("text.txt").write_text("ab\n")
    command = [Path(sys.executable).with_name("unstall"), "prepare-data", "text.txt", "--output", "corpus"]
    subprocess.run(command, env=plain_environment | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    assert Path("corpus.bin").read_bytes() == b"a\0b\0\0\0"  # as uint16; NeMo 2's end-of-text token is 0
