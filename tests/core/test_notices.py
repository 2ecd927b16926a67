import logging
import sys
import time

import pytest

from numba_rnn._core import notices


@pytest.mark.parametrize(("is_terminal", "level"), [(True, logging.WARNING), (False, logging.INFO)])
def test_only_a_long_compilation_is_announced_and_once(monkeypatch, caplog, is_terminal, level):
    caplog.set_level(logging.INFO, "numba_rnn")
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with notices.compiling("a short kernel"):
        pass
    monkeypatch.setattr(notices, "PATIENCE_SECONDS", 0.01)
    with notices.compiling("a long kernel"):
        time.sleep(0.5)
    message = "numba_rnn is compiling a long kernel. The result is cached on disk for later runs."
    assert caplog.record_tuples == [("numba_rnn", level, message)]
