"""Finds CUDA packages that do not suit each other, torch, the driver or the card."""

import contextlib
import importlib
import importlib.metadata
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Version = tuple[int, ...]
_CUDA = "numba_rnn._cuda"
_NUMPY_FOR_BFLOAT16 = (2, 1, 2)


class Installation(NamedTuple):
    """Versions of CUDA, unless said otherwise. What is absent or cannot be loaded is None."""

    torch: Version | None = None
    bindings: Version | None = None
    cupy: Version | None = None
    compiler: Version | None = None
    assembler: Version | None = None  # the nvJitLink that is loaded
    driver: Version | None = None
    card: Version | None = None  # its compute capability
    target: Version | None = None  # the one that kernels are compiled for
    numpy: Version | None = None  # its own version
    wanted_bindings: str | None = None  # cuda-core's requirement, if the installed ones fail it


def survey() -> Installation:
    """torch comes first, as in users' programs, since the libraries that it loads are the ones that stay."""
    load = importlib.import_module
    torch = _found(lambda: _parsed(load("torch").version.cuda))
    card = _found(lambda: tuple(load(f"{_CUDA}.driver.launcher").context_of(0).capability))
    return Installation(
        torch=torch,
        bindings=_found(lambda: _parsed(importlib.metadata.version("cuda-bindings"))),
        cupy=_found(lambda: _decoded(load("cupy").cuda.driver.get_build_version())),
        compiler=_found(lambda: load("cuda.bindings.nvrtc").nvrtcVersion()[1:]),
        assembler=_found(lambda: load("cuda.bindings.nvjitlink").version()),
        driver=_found(lambda: _decoded(load("cuda.bindings.driver").cuDriverGetVersion()[1])),
        card=card,
        target=card and _found(lambda: load(f"{_CUDA}.compiler.ptx").target_for(card)),
        numpy=_parsed(importlib.metadata.version("numpy")),
        wanted_bindings=_found(_unmet_bindings),
    )


def _found(look: Callable[[], Any]) -> Any:
    with contextlib.suppress(Exception):  # a broken installation fails in any number of ways
        return look()


def _parsed(version: str) -> Version:
    return tuple(int(part) for part in version.split(".")[:3] if part.isdigit())


def _decoded(version: int) -> Version:
    return version // 1000, version % 1000 // 10


def _unmet_bindings() -> str | None:
    from packaging.requirements import Requirement  # numba-cuda brings it

    installed = importlib.metadata.version("cuda-bindings")
    extra = dict(extra=f"minimal-sysctk{_parsed(installed)[0]}")
    for needed in map(Requirement, importlib.metadata.requires("cuda-core") or ()):
        applies = needed.name == "cuda-bindings" and (needed.marker is None or needed.marker.evaluate(extra))
        if applies and installed not in needed.specifier:
            return f"{needed.name}{needed.specifier}"
    return None


def mismatches(found: Installation) -> Iterator[str]:
    """Each says what is wrong, what follows from it, and what to install."""
    if not found.bindings:
        return
    major = (found.torch or min(found.bindings, found.driver or found.bindings))[0]
    install = f'pip install ".[{"torch," if found.torch else ""}cu{major}]"'
    suffix = "-cu12" if major == 12 else ""

    if found.driver and found.torch and found.torch[0] > found.driver[0]:
        yield (
            f"torch is built for CUDA {found.torch[0]}, but the driver only runs CUDA {_text(found.driver)}. "
            f'Update the driver, or in a new environment run: pip install ".[torch,cu{found.driver[0]}]"'
        )
    owner = "torch" if found.torch else "the driver" if major < found.bindings[0] else "cuda-bindings"
    if found.bindings[0] != major:
        yield f"cuda-bindings is for CUDA {found.bindings[0]}, but {owner} is for CUDA {major}. Run: {install}"
    if found.cupy and found.cupy[0] != major:
        yield (
            f"CuPy is for CUDA {found.cupy[0]}, but {owner} is for CUDA {major}. "
            f"Run: pip uninstall cupy-cuda12x cupy-cuda13x, and then: {install}"
        )
    if found.wanted_bindings:
        yield (
            f"cuda-core needs {found.wanted_bindings}, but {_text(found.bindings)} is installed, so no kernel "
            f"compiles. Run: {install}"
        )
    if found.assembler and found.compiler and found.assembler < found.compiler:
        yield (
            f"nvJitLink {_text(found.assembler)} is loaded, and is older than the compiler ({_text(found.compiler)}). "
            "Kernels are assembled as the older PTX version. If that fails, install a torch built for CUDA "
            f'{_text(found.compiler)} or later, or run: pip install "nvidia-nvjitlink{suffix}>={_text(found.compiler)}"'
        )
    if found.card and found.target and found.card != found.target:
        yield (
            f"The compiler does not know sm_{_text(found.card, '')}, so kernels are compiled for "
            f"sm_{_text(found.target, '')}, which that card also runs. A newer cuda-toolkit may make faster ones."
        )
    if found.cupy and found.numpy and found.numpy < _NUMPY_FOR_BFLOAT16:
        needed = _text(_NUMPY_FOR_BFLOAT16)
        yield f'CuPy has no bfloat16 with NumPy {_text(found.numpy)}. Run: pip install "numpy>={needed}"'


def _text(version: Version, separator: str = ".") -> str:
    return separator.join(map(str, version))
