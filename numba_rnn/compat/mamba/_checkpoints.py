"""A model's config and weights, in a folder or in a repository of the Hugging Face Hub."""

import contextlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..._core.optional import require

CONFIG, WEIGHTS = "config.json", "pytorch_model.bin"
# What `write` saves comes first, so that it is read back from a folder that held another format before.
_FORMATS = WEIGHTS, "model.safetensors", "model.safetensors.index.json", f"{WEIGHTS}.index.json"


def read_config(model_name: Any) -> dict[str, Any]:
    return _read(_found(model_name, CONFIG), _json)


def read_weights(source: Any) -> dict[str, Any]:
    path = _found(source, *_FORMATS)
    if path.suffix != ".json":
        return _read(path, _tensors)
    weights = {}
    for shard in sorted(set(_read(path, lambda index: _json(index)["weight_map"]).values())):
        weights.update(_read(_found(source, shard), _tensors))
    return weights


def load_state_dict_hf(model_name: Any, device: Any = None, dtype: Any = None) -> dict[str, Any]:
    return {name: tensor.to(device=device, dtype=dtype) for name, tensor in read_weights(model_name).items()}


def write(destination: Any, config: dict[str, Any], weights: dict[str, Any]) -> None:
    folder = Path(destination).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        Path(drafts, CONFIG).write_text(json.dumps(config, indent=4), "utf-8")
        torch.save(weights, Path(drafts, WEIGHTS))
        for name in (WEIGHTS, CONFIG):
            Path(drafts, name).replace(folder / name)


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())  # from bytes, it finds the encoding and skips a byte-order mark


def _tensors(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return require("safetensors.torch", f"Loading {path.name}").load_file(path)
    return torch.load(path, "cpu", weights_only=True)


def _read(path: Path, reader: Callable[[Path], Any]) -> dict[str, Any]:
    try:
        content = reader(path)
    except (ImportError, PermissionError, MemoryError):
        raise
    except Exception as error:  # each reader has types of its own for a damaged file
        raise ValueError(f"{path} is cut short, damaged or in another format: {error!r}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; expected names with their values")
    return content


def _found(source: Any, *names: str) -> Path:
    """The first of the files that is there."""
    folder = Path(source).expanduser()
    is_local = folder.exists() or isinstance(source, Path) or source.startswith((".", "/", "~"))
    if is_local and not folder.is_dir():
        raise FileNotFoundError(f"{source} is not a folder; expected the folder that holds {CONFIG}")
    for name in names:
        if is_local and (folder / name).is_file():
            return folder / name
        if not is_local:
            hub = require("huggingface_hub", f"{source} is not a folder, and loading it")
            with contextlib.suppress(hub.errors.EntryNotFoundError):
                return Path(hub.hf_hub_download(source, name))
    raise FileNotFoundError(f"{source} has no {' or '.join(names)}, or it could not be fetched")
