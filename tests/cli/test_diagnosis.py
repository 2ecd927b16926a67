"""What `check` says of CUDA packages that do not suit each other."""

import re

import pytest
import torch

from numba_rnn._cli import diagnosis
from numba_rnn._core.optional import MissingDependencyError, require

SOUND = diagnosis.Installation(
    torch=(12, 8), bindings=(12, 9, 7), cupy=(12, 9), compiler=(12, 8), assembler=(12, 8), driver=(13, 0),
    card=(7, 5), target=(7, 5), numpy=(2, 1, 2),
)  # fmt: skip


@pytest.mark.parametrize("found", [SOUND, SOUND._replace(torch=None), diagnosis.Installation(torch=(13, 0))])
def test_a_sound_installation_has_no_mismatch(found):
    assert list(diagnosis.mismatches(found)) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(bindings=(13, 0, 1)), r'cuda-bindings is for CUDA 13, but torch is for CUDA 12.*"\.\[torch,cu12\]"'),
        (dict(cupy=(13, 0)), "CuPy is for CUDA 13, but torch is for CUDA 12. Run: pip uninstall"),
        (dict(torch=None, driver=(12, 4), bindings=(13, 0)), r'but the driver is for CUDA 12.*"\.\[cu12\]"'),
        (dict(torch=(13, 0), bindings=(13, 0), cupy=(13, 0), driver=(12, 8)), "the driver only runs CUDA 12.8"),
        (dict(wanted_bindings="cuda-bindings>=12.9.9"), "cuda-core needs cuda-bindings>=12.9.9, but 12.9.7 is"),
        (dict(assembler=(12, 4)), 'nvJitLink 12.4 is loaded.*"nvidia-nvjitlink-cu12>=12.8"'),
        (dict(card=(12, 1), target=(12, 0)), "does not know sm_121, so kernels are compiled for sm_120"),
        (dict(numpy=(2, 0, 2)), 'CuPy has no bfloat16 with NumPy 2.0.2.*"numpy>=2.1.2"'),
    ],
)
def test_each_mismatch_says_what_to_install(change, message):
    [found] = diagnosis.mismatches(SOUND._replace(**change))
    assert re.search(message, found)


def test_the_survey_finds_the_compiler():
    pytest.importorskip("numba_cuda")
    found = diagnosis.survey()
    assert found.compiler[0] == found.assembler[0] == found.bindings[0] and found.wanted_bindings is None


@pytest.mark.parametrize(("cuda", "extra"), [("12.8", "torch,cu12"), ("13.0", "torch,cu13"), (None, "cu13")])
def test_the_advised_extra_follows_torch(monkeypatch, cuda, extra):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(MissingDependencyError, match=re.escape(f'run: pip install ".[{extra}]"')):
        require("cuda_that_is_absent", "A test")
