"""Real processes on loopback: the split scans, and the layers under DDP and FSDP2."""

import copy
import datetime
import os
import sys

import pytest
import torch
from helpers import CONV, DELTA, GLA, LAYERS, LINEAR, SCAN, SSD, assert_close, to_torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import numba_rnn.distributed as split
from numba_rnn._bench.language_model import LanguageModel

CASES = [
    (LINEAR, (2, 50, 3), dict(initial_state=True)),
    (LINEAR, (2, 50, 3), dict(dtype="complex64", gate_shape=(3,), initial_state=True, reverse=True)),
    (SCAN, (2, 50, 6, 4), dict(gated=True, initial_state=True)),
    (SCAN, (1, 50, 4, 3), dict(complex_A=True, groups=("constant", 2), reverse=True)),
    (SSD, (2, 50, 4, 3, 2, 5), dict(gated=True, initial_state=True, delta_limit=(0.01, 0.05))),
    (GLA, (2, 50, 2, 4), dict(values=3, group=2, initial_state=True, reverse=True)),
    (GLA, (1, 50, 2, 4), dict(gate="head")),
    (GLA, (1, 50, 2, 4), dict(gate=None)),
    (DELTA, (2, 50, 2, 4), dict(values=3, group=2, initial_state=True, gate=None)),
    (DELTA, (1, 50, 2, 4), dict(gate="key", reverse=True)),
    (CONV, (2, 50, 3), dict(initial_state=True)),
    (CONV, (1, 50, 3), dict(reverse=True)),
]
CASES += [
    (entry, (1, 50, *sizes), dict(initial_state=True, cu_seqlens=edges, reverse=reverse))
    for entry, *sizes in [(LINEAR, 3), (SCAN, 6, 4), (SSD, 4, 3, 2, 5), (GLA, 2, 4), (DELTA, 2, 4), (CONV, 3)]
    for edges in ([0, 0, 7, 19, 19, 46, 50, 50], [0, 48, 50])
    for reverse in (False, True)
]


def loss(*tensors):
    return sum((tensor - 1).abs().square().sum() for tensor in tensors)


def check_scan(entry, arguments, steps, sent):
    """This rank holds `steps`. Summed over the ranks, the gradients are those of one process."""
    leaves = {name: value for name, value in arguments.items() if getattr(value, "requires_grad", False)}
    y, state = entry.function(**arguments)
    expected = torch.autograd.grad(loss(y) + distributed.get_world_size() * loss(state), list(leaves.values()))

    own = {name: value[:, steps] for name, value in leaves.items() if value.shape[1:2] == (50,)}
    sent.clear()
    own_y, own_state = getattr(split, entry.name)(**arguments | own)
    found = torch.autograd.grad(loss(own_y, own_state), list(leaves.values()), materialize_grads=True)
    found = [gradient.resolve_conj().contiguous() for gradient in found]
    for gradient in found:
        distributed.all_reduce(gradient)
    one_state = state.numel() // (len(state) if "cu_seqlens" in arguments else 1)
    assert 0 < max(sent) <= 3 * one_state and len(sent) == 2 + ("cu_seqlens" in arguments)
    assert_close(dict(enumerate([own_y, own_state, *found])), dict(enumerate([y[:, steps], state, *expected])))


def check_data_parallel(rank, count):
    torch.manual_seed(0)
    model, tokens = LanguageModel(8, (make(8) for make in LAYERS), 16), torch.randint(16, (2 * count, 12))

    def trained(model, tokens):
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(2):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(tokens[:, :-1])[0].mT, tokens[:, 1:]).backward()
            optimizer.step()
        return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]

    sharded, mesh = copy.deepcopy(model), distributed.init_device_mesh("cpu", (count,))
    for module in (*sharded.layers, sharded):
        fully_shard(module, mesh=mesh)
    found = [trained(each, tokens[rank::count]) for each in (DistributedDataParallel(copy.deepcopy(model)), sharded)]
    expected = dict(enumerate(trained(model, tokens)))
    for parameters in found:
        assert_close(dict(enumerate(parameters)), expected)


def worker(rank, cuts, store, backend, device):
    count, sent, gather = len(cuts) - 1, [], distributed.all_gather
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group(backend, f"file://{store}", datetime.timedelta(minutes=5), count, rank)
    distributed.all_gather = lambda *given: (sent.append(given[1].numel()), gather(*given))
    for entry, shape, options in CASES:
        arguments = to_torch(entry.arguments(*shape, **options), device)
        if entry in (SCAN, SSD):
            arguments["A"].data /= 20  # so that a state outlasts a rank's steps
        check_scan(entry, arguments, slice(*cuts[rank : rank + 2]), sent)
    distributed.all_gather = gather
    if count == 2 and device == "cpu":
        check_data_parallel(rank, count)
    distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("cuts", "backend", "device"),
    [
        pytest.param((0, 19, 50), "gloo", "cpu", id="two"),
        pytest.param((0, 47, 47, 49, 50), "gloo", "cpu", id="four-and-one-empty"),
        pytest.param((0, 19, 50), "gloo", "cuda", id="two-on-one-gpu", marks=pytest.mark.gpu),
        pytest.param((0, 50), "nccl", "cuda", id="nccl", marks=pytest.mark.gpu),  # it takes one rank for each GPU
    ],
)
@pytest.mark.slow
def test_ranks_agree_with_one_process(tmp_path, cuts, backend, device):
    settings = cuts, tmp_path / "store", backend, device
    context = torch.multiprocessing.spawn(worker, settings, len(cuts) - 1, join=False)
    while not context.join():  # it raises what a worker raised
        pass
    assert [process.exitcode for process in context.processes] == [0] * (len(cuts) - 1)


def test_no_process_group_or_no_tensors():
    with pytest.raises(RuntimeError, match="init_process_group"):
        split.linear_scan(**to_torch(LINEAR.arguments(1, 3, 2)))
    with pytest.raises(TypeError, match="u is a NumPy array; expected a torch tensor"):
        split.selective_scan(**SCAN.arguments(1, 3, 2, 2))
