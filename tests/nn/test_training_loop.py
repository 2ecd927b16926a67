"""Every layer and stand-in through a whole training loop: accumulation, a scaler, clipping and an optimiser."""

import copy
import functools

import pytest
import torch
from helpers import LAYERS
from torch.utils._pytree import tree_leaves

from numba_rnn._runtime.torch.memory import overlapping
from numba_rnn.compat import evnn, mamba
from numba_rnn.compat import torch as stand_ins

KINDS = ["LSTM", "GRU", "RNN"]
ADAPTERS = [
    *(functools.partial(getattr(stand_ins, kind), hidden_size=8) for kind in KINDS),
    functools.partial(evnn.EGRU, hidden_size=8),
    mamba.Mamba,
    functools.partial(mamba.Mamba2, headdim=4, d_state=4),
]


def loss_of(layer, x):
    return tree_leaves(layer(x))[0].sin().sum()


def trained(layer, batches):
    optimiser = torch.optim.SGD(layer.parameters(), 0.1)
    scaler = torch.amp.GradScaler(batches.device.type, init_scale=4.0)
    for pieces in batches:
        optimiser.zero_grad()
        for x in pieces:
            scaler.scale(loss_of(layer, x)).backward()
        scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
        scaler.step(optimiser)
        scaler.update()
    return layer.state_dict()


def trained_by_hand(layer, batches):
    """The same arithmetic, with no gradient changed in place."""
    parameters = [each for each in layer.parameters() if each.requires_grad]
    for pieces in batches:
        slopes = torch.autograd.grad(sum(loss_of(layer, x) for x in pieces), parameters, materialize_grads=True)
        norm = torch.cat([each.flatten() for each in slopes]).norm()
        for parameter, slope in zip(parameters, slopes, strict=True):
            parameter.data -= 0.1 * slope * (0.5 / (norm + 1e-6)).clamp(max=1)
    return layer.state_dict()


@pytest.fixture
def batches(device):
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.randn(3, 2, 2, 5, 8, device=device)


@pytest.mark.parametrize("make", LAYERS + ADAPTERS)
def test_a_loop_equals_its_arithmetic(batches, make):
    layer = make(8).to(batches.device)
    torch.testing.assert_close(trained(copy.deepcopy(layer), batches), trained_by_hand(layer, batches))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, dict(num_layers=2, bidirectional=True)])
def test_a_stand_in_trains_as_torch_s_layer_does(batches, kind, options):
    theirs = getattr(torch.nn, kind)(8, 8, device=batches.device, **options)
    layer = stand_ins.convert(copy.deepcopy(theirs))
    torch.testing.assert_close(trained(layer, batches), trained(theirs, batches))


@pytest.mark.parametrize("make", LAYERS + ADAPTERS)
def test_results_and_gradients_have_their_own_memory(batches, make):
    """FSDP hangs a hook on each result, which a view loses when it is changed in place."""
    layer = make(8).to(batches.device)
    results = tree_leaves(layer(batches[0, 0]))
    assert [each._base for each in results] == [None] * len(results)
    results[0].sum().backward()
    assert not overlapping([each.grad for each in layer.parameters() if each.grad is not None])
