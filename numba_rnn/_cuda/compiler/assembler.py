"""From PTX to machine code, by nvJitLink. The driver could do it too, but refuses PTX from a newer toolkit."""

import re
from typing import Any, NamedTuple

Capability = tuple[int, int]


class Binary(NamedTuple):
    cubin: bytes
    report: str  # the assembler's: registers, spills


class UnknownCardError(RuntimeError):
    """The card is newer than the nvJitLink that is loaded."""


def assemble(ptx: str, capability: Capability) -> Binary:
    try:
        return _assemble(ptx, capability)
    except RuntimeError as error:
        if "is not defined for option 'gpu-name'" in str(error):
            raise UnknownCardError(error) from None
        known = re.search(r"Unsupported \.version .*current version is '([\d.]+)'", str(error))
        if not known:
            raise
    # Another library loaded an nvJitLink older than the compiler. It knows our instructions, if not the PTX's version.
    return _assemble(re.sub(r"\.version [\d.]+", f".version {known[1]}", ptx, count=1), capability)


def _assemble(ptx: str, capability: Capability) -> Binary:
    from cuda.bindings import nvjitlink

    only_this_card = "a" if ".target sm_90a" in ptx else ""
    options = ["-arch=sm_{}{}{}".format(*capability, only_this_card), "-Xptxas=-v"]
    linker = nvjitlink.create(len(options), options)
    source = ptx.encode() + b"\0"

    def fetched(size: Any, get: Any) -> bytes:
        buffer = bytearray(size(linker))
        get(linker, buffer)
        return bytes(buffer)

    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel.ptx")
        nvjitlink.complete(linker)
        cubin = fetched(nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
        return Binary(cubin, fetched(nvjitlink.get_info_log_size, nvjitlink.get_info_log).decode())
    except nvjitlink.nvJitLinkError as error:
        log = fetched(nvjitlink.get_error_log_size, nvjitlink.get_error_log).decode()
        raise RuntimeError(f"Assembling a kernel with {options[0]} failed: {log}") from error
    finally:
        nvjitlink.destroy(linker)
