"""The demo's text, in and out."""

import codecs
import sys
from pathlib import Path

from .._bench.system import UsageError

SHORTEST = 1000
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read(path: Path | None) -> bytes:
    """A file's bytes. One that opens with a byte-order mark, as Windows saves Unicode, is converted to UTF-8."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(dict.fromkeys(topics.values())).encode()
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    encoding = next((encoding for mark, encoding in _MARKS.items() if content.startswith(mark)), None)
    if encoding:
        content = content.decode(encoding, errors="replace").encode()
    if not content:
        raise UsageError(f"{path} is empty; the demo needs at least {SHORTEST} bytes of text")
    if len(content) < SHORTEST:
        raise UsageError(f"{path} is too short, at {len(content)} bytes; the demo needs at least {SHORTEST}")
    return content


def printable(content: bytes) -> str:
    """Sampled bytes as text that neither controls the terminal nor exceeds its encoding."""
    text = content.decode(errors="replace").replace("\r\n", "\n")
    text = "".join(character if character.isprintable() or character in "\n\t" else "?" for character in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, errors="replace").decode(encoding)
