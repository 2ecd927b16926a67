"""Imports of the optional dependencies, with errors that say what to install."""

import importlib
from types import ModuleType

_CUDA = 'pip install ".[cu13]" (".[cu12]" for a CUDA 12 driver)'
_INSTALL = {
    "torch": 'pip install ".[torch]"',
    "tqdm": 'pip install ".[torch]"',
    "psutil": 'pip install ".[torch]"',
    "transformers": 'pip install ".[transformers]"',
    "huggingface_hub": "pip install huggingface_hub",
    "greenlet": 'pip install ".[emulator]"',
    "ml_dtypes": "pip install ml_dtypes",
    "cupy": _CUDA,
    "numba_cuda": _CUDA,
    "cuda.bindings.driver": _CUDA,
}


class MissingDependencyError(ImportError):
    """An optional part was asked for, and a package that it needs cannot be imported."""


def require(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError)
        cause = "is not installed" if absent else f"cannot be imported ({error})"
        raise MissingDependencyError(
            f"{purpose} needs {module}, which {cause}. In the numba_rnn checkout, run: {_INSTALL[module]}", name=module
        ) from error
