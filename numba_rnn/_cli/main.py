"""Parses the command line, and turns the user's mistakes into one-line messages."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import __version__
from .._bench.system import UsageError
from .._bench.table import TABLE
from .._core.optional import MissingDependencyError, require

MODELS = dict(mamba="Mamba", gsa="GatedSlotAttention", rnn="MultiHeadRNN", egru="EGRU", mingru="MinGRU")
MODELS |= dict(lstm="LSTM", gru="GRU", slstm="SLSTM", mamba2="Mamba2", deltanet="GatedDeltaNet")
MODELS |= dict(mamba3="Mamba3", rwkv7="RWKV7")


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"{text} is less than {least}")
        return int(text)

    return integer


def _model(text: str) -> str:
    """Takes a layer's class name too, in any case and with any dashes."""
    plain = re.sub("[-_]", "", text.lower())
    return next((short for short, name in MODELS.items() if plain in (short, name.lower())), text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="numba-rnn", description="Recurrences as GPU kernels written in Python.")
    parser.add_argument("--version", action="version", version=f"numba-rnn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train a small language model, then sample from it")
    demo.add_argument("text_file", nargs="?", type=Path, metavar="TEXT_FILE", help="default: Python's own help topics")
    demo.add_argument("--model", type=_model, choices=MODELS, default="mamba", help="the layer (default: %(default)s)")
    demo.add_argument("--steps", type=_at_least(1), default=600, help="training steps (default: %(default)s)")
    demo.add_argument("--generate", type=_at_least(0), default=400, metavar="BYTES", help="default: %(default)s")
    demo.add_argument("--prompt", help="text to continue (default: the start of the held-out text)")
    demo.add_argument("--seed", type=_at_least(0), default=0, help="default: %(default)s")

    commands.add_parser("check", help="list what is installed, and compare each back end with the reference")

    bench = commands.add_parser("bench", help="check and time the benchmark workloads")
    parts = [*TABLE, "cells", "layers", "scan", "models"]
    bench.add_argument("op", nargs="?", choices=parts, metavar="OP", help=f"one of {', '.join(parts)}; default: all")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also save the results to a new file")
    bench.add_argument("--scaling", action="store_true", help="also time sizes just off, and ten times the length")
    bench.add_argument("--startup", action="store_true", help="also time the import and the first call")

    for command in (demo, bench):
        command.add_argument("--device", choices=("cpu", "cuda"), help="default: the best one present")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command != "check":
            require("torch", f"numba-rnn {options.command}")
        status = importlib.import_module(f"{__package__}.{options.command}").run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `demo | head`. Python flushes once more when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, MissingDependencyError) as error:
        print(f"numba-rnn: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
