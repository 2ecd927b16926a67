"""Imports of the optional dependencies, with errors that say what to install."""

import importlib
import sys
from types import ModuleType

_INSTALL = {
    "torch": 'pip install ".[torch]"',
    "tqdm": 'pip install ".[torch]"',
    "psutil": 'pip install ".[torch]"',
    "safetensors.torch": 'pip install ".[torch]"',
    "transformers": 'pip install ".[transformers]"',
    "huggingface_hub": "pip install huggingface_hub",
    "greenlet": 'pip install ".[emulator]"',
    "ml_dtypes": "pip install ml_dtypes",
}


class MissingDependencyError(ImportError):
    """An optional part was asked for, and a package that it needs cannot be imported."""


def cuda_install_command() -> str:
    """A process holds one CUDA, so torch's decides. Naming the `torch` extra keeps pip from breaking torch's pins."""
    version = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None)
    if version:
        return f'pip install ".[torch,cu{version.partition(".")[0]}]"'
    return 'pip install ".[cu13]" (".[cu12]" if torch.version.cuda is 12, or with no torch if the driver is)'


def require(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError)
        cause = "is not installed" if absent else f"cannot be imported ({error})"
        command = _INSTALL.get(module) or cuda_install_command()
        raise MissingDependencyError(
            f"{purpose} needs {module}, which {cause}. In the numba_rnn checkout, run: {command}", name=module
        ) from error
