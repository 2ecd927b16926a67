"""What `./run` asks pip for, with stand-ins for pip and for the driver's tool."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def script(path, line):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("banner", "torch_cuda", "expected"),
    [
        ("", None, "[torch,emulator]"),
        ("", "'13.0'", "[torch,emulator]"),
        ("| Driver Version: 580.1  CUDA Version: 13.0 |", None, "[torch,emulator,cu13]"),
        ("| KMD Version: 610.43  CUDA UMD Version: 13.3 |", None, "[torch,emulator,cu13]"),
        ("| CUDA Version: 12.4 |", None, "[torch,emulator,cu12] torch<2.11"),
        ("| CUDA Version: 13.0 |", "'12.8'", "[torch,emulator,cu12]"),
        ("| CUDA Version: 13.0 |", "None", "[torch,emulator,cu13]"),
    ],
)
def test_the_extra_follows_torch_and_then_the_driver(tmp_path, banner, torch_cuda, expected):
    for name in ("run", "setup.cfg"):
        shutil.copy(ROOT / name, tmp_path)
    script(tmp_path / "tools/nvidia-smi", f"echo '{banner}'" if banner else "exit 9")
    script(tmp_path / ".venv/bin/pip", 'echo "$@"')
    script(tmp_path / ".venv/bin/numba-rnn", "true")
    if torch_cuda:
        script(tmp_path / ".venv/lib/python3.12/site-packages/torch/version.py", f"cuda: Optional[str] = {torch_cuda}")
    environment = os.environ | {"PATH": f"{tmp_path / 'tools'}{os.pathsep}{os.environ['PATH']}"}
    assert subprocess.check_output([tmp_path / "run", "check"], env=environment, text=True).endswith(f"{expected}\n")
