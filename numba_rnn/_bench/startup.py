"""Times the import, and an op's first call with an empty cache and with a full one, each in a new process."""

import json
import os
import subprocess
import sys
import tempfile

from .._core.cases import Entry, Workload

_SCRIPT = """
import json, sys, time
began = time.perf_counter()
import numba_rnn
imported = time.perf_counter() - began

from numba_rnn._bench.measure import Case, precision_of, tensors_for, torch
from numba_rnn._bench.table import TABLE
entry = TABLE[sys.argv[1]]
workload = entry.workloads[int(sys.argv[2])]
case = Case(entry.function, tensors_for(entry, workload))
leaf = torch.ones(1, requires_grad=True)
torch.autograd.grad(leaf, leaf, leaf)  # torch imports sympy here, whatever the op
began = time.perf_counter()
with precision_of(workload):
    case.with_backward()
if case.on_gpu:
    torch.cuda.synchronize()
print(json.dumps([imported, time.perf_counter() - began]))
"""


def startup_seconds(entry: Entry, workload: Workload) -> dict[str, float]:
    command = [sys.executable, "-c", _SCRIPT, entry.name, str(entry.workloads.index(workload))]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | dict.fromkeys(("NUMBA_RNN_CACHE_DIR", "NUMBA_CACHE_DIR", "CUDA_CACHE_PATH"), cache)
        (imported, cold), (_, cached) = (
            json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
        )
    return {"import": imported, "first_call": cold, "first_call_cached": cached}
