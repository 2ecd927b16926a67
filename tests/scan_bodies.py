"""Loop bodies that people write, and random ones, with the arrays to run them on."""

import random

import torch
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import numba_rnn as nr
from numba_rnn.steps import outer, read

SEQS, TIME = 3, 5
LAYOUTS = dict(
    dense={},
    padded=dict(lengths=[2, 0, 5], reverse=True),
    packed=dict(cu_seqlens=[0, 3, 3, 5]),
    packed_in_reverse=dict(cu_seqlens=[0, 1, 1, 5], reverse=True),
)
BODIES = {}


class Arrays:
    """Makes a case's arrays, and remembers them."""

    def __init__(self, backend, layout="dense", dtype=torch.float64, time=TIME):
        torch.manual_seed(0)
        self.placed = dict(device="cuda" if backend == "cuda" else "cpu", dtype=dtype)
        self.layout, self.time, self.leaves = LAYOUTS[layout], time, []

    def weight(self, *shape, scale=0.5):
        self.leaves.append((scale * torch.randn(shape, **self.placed)).requires_grad_())
        return self.leaves[-1]

    def state(self, *shape):
        return self.weight(SEQS, *shape)

    def steps(self, *shape):
        return self.weight(1 if "cu_seqlens" in self.layout else SEQS, self.time, *shape, scale=1)

    def mask(self):
        return torch.rand(1 if "cu_seqlens" in self.layout else SEQS, self.time, device=self.placed["device"]) < 0.4

    def module(self, module):
        self.leaves += module.to(**self.placed).parameters()
        return module

    def check(self, step, state, *inputs, backend, tolerance=1e-9, **keywords):
        def results(**keywords):
            found = [x for x in tree_leaves(nr.scan(step, state, *inputs, **self.layout, **keywords)) if x is not None]
            loss = sum((x + i).sin().sum() for i, x in enumerate(found))
            return [*found, *torch.autograd.grad(loss, self.leaves, materialize_grads=True)]

        ours, theirs = results(backend=backend, **keywords), results(backend="loop")
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def body(phrase):
    """`phrase` is from what `explain` says on a GPU."""
    return lambda make: BODIES.update({make.__name__: (make, phrase)})


@body("persistent loop")
def lstm_with_resets(new):
    cell = new.module(torch.nn.LSTMCell(3, 4))

    def step(state, x, done):
        h, c = cell(x, [torch.where(done[:, None], 0, part) for part in state])
        return h, (h, c)

    return step, (new.state(4), new.state(4)), new.steps(3), new.mask()


@body("Part 1 of the state runs step by step, in the persistent loop")
def stacked_cells(new):
    one, other = new.module(torch.nn.GRUCell(3, 4)), new.module(torch.nn.RNNCell(4, 2))

    def step(state, x):
        low = one(x, state["a"])
        high = other(low, state["b"])
        return dict(y=high.softmax(-1)), dict(a=low, b=high)

    return step, dict(a=new.state(4), b=new.weight(1, 2)), new.steps(3)


@body("general loop")
def lstm_with_a_projection(new):
    into, back = new.weight(3, 16), new.weight(4, 3)

    def step(state, x):
        i, f, g, o = (x + state[0] @ into).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = (o.sigmoid() * c.tanh()) @ back
        return h, (h, c)

    return step, (new.state(3), new.state(4)), new.steps(16)


@body("general loop")
def layer_norm_gru(new):
    gates, norm = new.module(torch.nn.Linear(7, 12)), new.module(torch.nn.LayerNorm(12))

    def step(h, x):
        reset, candidate, update = norm(gates(torch.cat([h, x], -1))).split(4, -1)
        h = torch.lerp(h, torch.tanh(reset.sigmoid() * candidate), (update - 1).sigmoid())
        return h, h

    return step, new.state(4), new.steps(3)


@body("general loop")
def gru_with_large_weights(new):
    gates, candidate = new.weight(48, 96, scale=0.1), new.weight(48, 48, scale=0.1)

    def step(h, x):
        r, z = torch.sigmoid(x[:, :96] + h @ gates).chunk(2, 1)
        h = z * h + (1 - z) * torch.tanh(x[:, 96:] + (r * h) @ candidate)
        return h, h

    return step, new.state(48), new.steps(144)


@body("a thread for each unit")
def adaptive_spiking_neuron(new):
    leak = new.weight(4)

    def step(state, current):
        v, threshold = state
        v = leak.sigmoid() * v + current
        fired = v > 0.2 + threshold
        spike = nr.math.with_gradient_of(fired, torch.atan(v - threshold))
        return (spike, v, fired), (v * (1 - spike.detach()), 0.9 * threshold + spike)

    return step, (new.state(4), new.state(4)), new.steps(4)


@body("a thread for each unit")
def two_buckets(new):
    def step(stores, rain, capacity):
        upper = stores[0] + F.softplus(rain)
        spill = (upper - capacity.exp()).clamp(min=0)
        lower = stores[1] + spill
        return 0.1 * lower.mean(-1), (upper - spill - 0.1 * torch.minimum(upper, lower), 0.9 * lower)

    return step, (new.state(2), new.state(2)), new.steps(1), new.steps(2)[:, :1]


@body("general loop")
def viterbi(new):
    transitions = new.weight(4, 4)

    def step(best, emitted):
        best, origin = (best.unsqueeze(2) + transitions).max(1)
        return origin.to(best.dtype), best + emitted.log_softmax(-1)

    return step, new.state(4), new.steps(4)


@body("general loop")
def kalman_filter(new):
    A, H, noise = new.weight(3, 3), new.weight(3), new.weight(3)

    def step(state, y):
        mean, root = state
        mean, P = mean @ A.T, A @ root @ root.mT @ A.T + torch.diag(noise.exp())
        gain = P @ H / ((P @ H) @ H + 1)[:, None]
        error = y - mean @ H
        return error**2, (mean + gain * error[:, None], P - gain[:, :, None] * (H @ P)[:, None])

    return step, (new.state(3), new.state(3, 3)), new.steps()


@body("general loop")
def kalman_filter_of_two_observations(new):
    H = new.weight(2, 3)

    def step(state, y):
        mean, root = state
        P = root @ root.mT
        gain = torch.linalg.solve(H @ P @ H.T + torch.eye(2).to(y), H @ P).mT
        mean = mean + (gain @ (y - mean @ H.T)[..., None])[..., 0]
        return mean, (mean, root - gain @ H @ root / 2)

    return step, (new.state(3), new.state(3, 3)), new.steps(2)


@body("general loop")
def attention_over_a_shifted_memory(new):
    def step(memory, x):
        weights = torch.einsum("bsd,bd->bs", memory, x).softmax(1)
        y = (weights[:, None] @ memory).squeeze(1)
        return y, torch.cat([memory[:, 1:], (x + y).unsqueeze(1)], 1)

    return step, new.state(3, 2), new.steps(2)


@body("general loop")
def diffusion_on_a_ring(new):
    def step(u, source):
        u = u + 0.1 * (u.roll(1, -1) + u.roll(-1, -1) - 2 * u) + source * u.flip(-1).var(-1, keepdim=True)
        return u[:, ::2], u

    return step, new.state(6), new.steps(1)


@body("a thread for each unit")
def complex_rotation_and_a_delay(new):
    angle = new.weight(3)

    def step(state, x):
        re, im, earlier = state
        return re - earlier, (angle.cos() * re - angle.sin() * im + x, angle.sin() * re + angle.cos() * im, x)

    return step, (new.state(3), new.state(3), new.state(3)), new.steps(3)


def on_a_matrix(new, step, *shapes, state=(2, 5, 7)):
    return step, new.state(*state), *(new.steps(2, *shape) for shape in ((5,), (5,), (7,), *shapes))


@body("linear attention, with a decay for each key")
def linear_attention_with_keys_across(new):
    def step(h, q, k, v, g):
        h = h * g.sigmoid().unsqueeze(-2) + v.unsqueeze(-1) @ k.unsqueeze(-2)
        return F.rms_norm((h @ q.unsqueeze(-1)).squeeze(-1), (7,), eps=1e-5) * F.silu(v), h

    return on_a_matrix(new, step, (5,), state=(2, 7, 5))


@body("linear attention, with a decay for each head")
def mamba2(new):
    A, D = new.weight(2), new.weight(2)

    def step(h, C, B, x, dt):
        dt = F.softplus(dt)
        h = (-A.exp() * dt).exp()[..., None, None] * h + torch.einsum("bh,bn,bhp->bhpn", dt, B, x)
        return torch.einsum("bhpn,bn->bhp", h, C) + D[:, None] * x, h

    return step, new.state(2, 7, 5), new.steps(5), new.steps(5), new.steps(2, 7), new.steps(2)


@body("the delta rule, with a decay for each head")
def delta_rule_as_a_transition(new):
    def step(h, q, k, v, g, beta):
        k, beta = F.normalize(k, dim=-1), beta.sigmoid()[..., None, None]
        h = g.sigmoid()[..., None, None] * (h - beta * outer(k, k) @ h) + beta * outer(k, v)
        return read(q, h) / 3, h

    return on_a_matrix(new, step, (), ())


@body("the delta rule, with a decay for each key. It runs in chunks.")
def kimi_as_its_paper_writes_it(new):
    def step(h, q, k, v, g, beta):
        k, beta = F.normalize(k, dim=-1), beta.sigmoid()[..., None, None]
        identity = torch.eye(5).to(h)[None].expand(len(h), 2, -1, -1)
        h = (identity - beta * outer(k, k)) @ torch.diag_embed(g.sigmoid()) @ h + beta * outer(k, v)
        return read(q, h), h

    return on_a_matrix(new, step, (5,), ())


@body("a product by a weight")
def a_transition_that_was_the_identity(new):
    def step(h, q, k, v):
        transition = torch.eye(5).to(h)
        transition[0, 1] = 0.5
        h = transition @ h + outer(k, v)
        return read(q, h), h

    return on_a_matrix(new, step)


@body("linear attention, with a decay for each key. It runs in chunks.")
def a_moving_average_of_outer_products(new):
    def step(h, q, k, v, gate):
        h = torch.lerp(h, outer(k, v), gate.sigmoid()[..., None])
        return read(q, h), h

    return on_a_matrix(new, step, (5,))


@body("linear attention, with no decay")
def normalised_attention_that_reads_first(new):
    def step(state, q, k, v):
        q, k = F.elu(q) + 1, F.elu(k) + 1
        y = read(q, state[0]) / (1 + (q * state[1]).sum(-1, keepdim=True) ** 2)
        return y, (state[0] + outer(k, v), state[1] + k)

    step, h, *inputs = on_a_matrix(new, step)
    return step, (h, new.state(2, 5)), *inputs


@body("linear attention, with a decay for each head")
def retention_with_resets(new):
    rate = new.weight(2, 1, 1)

    def step(h, q, k, v, done):
        h = rate.sigmoid() * h * (1 - done.float())[:, None, None, None] + outer(k, v)
        return read(q, h), h

    return *on_a_matrix(new, step), new.mask()


@body("checkpoint")
def fast_weights_with_momentum(new):
    def step(state, q, k, v):
        h, momentum = state
        momentum = 0.5 * momentum - 0.1 * outer(k, read(k, h) - v)
        return read(q, h + momentum), (0.9 * h + momentum, momentum)

    step, h, *inputs = on_a_matrix(new, step)
    return step, (h, new.state(2, 5, 7)), *inputs


@body("a decay for each entry")
def mamba1(new):
    A = new.weight(6, 4)

    def step(h, u, dt, B, C):
        dt = F.softplus(dt)[..., None]
        h = torch.exp(-A.exp() * dt) * h + dt * u[..., None] * B[:, None]
        return torch.einsum("bdn,bn->bd", h, C), h

    return step, new.state(6, 4), new.steps(6), new.steps(6), new.steps(4), new.steps(4)


def random_body(seed, new):
    """Its values are all (batch, 2, 3)."""
    scales, square, full = new.weight(3), new.weight(3, 3), new.weight(6, 6)
    unary = [
        torch.tanh, torch.sin, F.gelu, F.softplus, torch.erf, lambda a: a.clamp(-0.5, 0.7), lambda a: a * scales,
        lambda a: a @ square, lambda a: F.linear(a.flatten(1), full).view(-1, 2, 3), lambda a: a.softmax(1),
        lambda a: F.layer_norm(a, (3,)).tanh(), lambda a: a - a.mean((1, 2), keepdim=True), lambda a: a.flip(1),
        lambda a: a.amax(-1, keepdim=True).expand(-1, -1, 3), lambda a: a.mT.reshape(-1, 2, 3), lambda a: a.cumsum(2),
    ]  # fmt: skip
    binary = [
        torch.add, torch.mul, torch.maximum, torch.logaddexp, lambda a, b: torch.where(a > 0.1, b, a.detach()),
        lambda a, b: torch.cat([a[..., :1], b[..., 1:]], 2), lambda a, b: (a @ b.mT).tanh() @ a,
        lambda a, b: torch.stack([a[:, 1], b.logsumexp(1)], 1), lambda a, b: a * b[:, :1, 2:],
    ]  # fmt: skip

    def step(state, x, gate):
        rng, values = random.Random(seed), [*state, x, x * gate]
        for _ in range(10):
            function = rng.choice(unary + 2 * binary)
            values.append(function(*rng.sample(values[-6:], 1 + (function in binary))))
        return (values[-1], values[-4].sum(1)), (values[-2].sin(), values[-3].sin())

    return step, (new.state(2, 3), new.weight(1, 2, 3)), new.steps(2, 3), new.steps(2, 1)
