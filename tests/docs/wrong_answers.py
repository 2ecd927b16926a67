"""For each exercise, by its test's name: plausible slips in its solution, and what the student must then be told."""

WRONG_ANSWERS = dict(
    adds_ten=[
        ("y[cuda.threadIdx.x] = x[cuda.threadIdx.x] + 10", "for i in range(4): y[i] = x[i] + 10", "its share is 1"),
        (
            "cuda.threadIdx.x] + 10",
            "i] + 10",
            "name 'i' is not defined. Your line is `y[cuda.threadIdx.x] = x[i] + 10`",
        ),
    ],
    has_a_guard=[("i < len(x)", "i <= len(x)", "Your line is `y[i] = x[i] + 10`, where y has shape (5,)")],
    uses_every_block=[("cuda.blockDim.x", "4", "y is first wrong at [12]")],
    covers_a_matrix=[("= x[row, column]", "= x[row]", "`x[row]` is not one value")],
    adds_its_neighbour=[(" if i > 0 else x[i]", "", "out of bounds")],
    is_chunked_and_the_same=[("k[:, 0])", "k[:, 0] / 2)", "the output is first wrong")],
    learns_by_a_new_rule=[("outer(written, v)", "outer(k, v - read(k, h))", "it reads the state in order to write it")],
    runs_backwards=[
        ("+ x[t, channel]", "+ x[t]", "`x[t]` is not one value"),
        ("+ x[t, channel]", "+ x[t, channel, 0]", "x[t, channel, 0]`, where x has shape (9, 40)"),
        (
            "channel = cuda.grid(1)\n    if channel < x.shape[1]:",
            "for channel in range(x.shape[1] if cuda.grid(1) == 0 else 0):",
            "thread 0 of block 0 writes 360 values of y; its share is 9",
        ),
        ("range(x.shape[0] - 1, -1, -1)", "reversed(range(x.shape[0]))", "numba cannot compile"),
        ("- 1, -1, -1)", "- 1, 0, -1)", "y is first wrong at [0, 0]: yours is 0,"),
        ("if channel < x.shape[1]", "if channel >= 0", "out of bounds"),
    ],
    resumes=[
        ("        state[channel] = h", "        pass", "y is first wrong at [5, 0]"),
        ("        state[channel] = h", "            state[channel] = h", "state was touched"),
    ],
    counts_sectors=[("min(4 * stride, 32)", "4 * stride", "a stride of 20 touches 32 sectors, not 80")],
    is_running_maximum=[
        ("ALL_LANES", "0", "leaves out its own lane"),
        (
            "        value = max(value, cuda",
            "        if lane >= 1 << level: value = max(value, cuda",
            "does not reach the",
        ),
        ("range(5)", "range(4)", "y is first wrong at [16]"),
        (
            "    for level in range(5):",
            "    for i in range(lane):\n        value = max(value, x[i])\n    for level in range(0):",
            "with shuffles it needs 2",
        ),
        (
            "        value = max(value, cuda.shfl_up_sync(ALL_LANES, value, 1 << level))",
            "        box = cuda.shared.array(32, float32)\n        box[lane] = value\n"
            "        value = max(value, box[max(lane - (1 << level), 0)])",
            "there is a race",
        ),
    ],
    turns_without_conflicts=[
        ("(32, 33)", "(32, 34)", "32 extra turns"),
        ("    cuda.syncthreads()\n", "", "there is a race"),
        ("tile[lane, row]", "x[lane, row]", "coalesced it needs 256"),
    ],
    is_gate_gradient=[("y[t - 1]", "y[t]", "d_a is first wrong at [1]"), ("t > 0", "t >= 0", "out of bounds")],
    is_summary=[("a.prod()", "a[1:].prod()", "from a state of 50")],
    keeps_sequences_apart=[("a[starts]", "a[starts - 1]", "first wrong at [6]")],
    reads_A_once=[("size * rates[n]", "size * A[channel, n]", "each thread reads A 112 times")],
    needs_least_memory=[("math.isqrt(steps)", "8", "for 1024 steps, k = 8 holds 136 states, and 64 are possible")],
    is_safe_softmax=[
        ("max(peak,", "min(peak,", "for widely spread scores"),
        ("peak = score\n", "peak = max(score, float32(0))\n", "for very negative scores"),
    ],
    keeps_small_gates=[("np.exp(later)", "np.exp(later.astype(float))", "the result is float64")],
    is_delta_rule=[("(float), -1)", "(float))", "o is first wrong at [0,"), ("v - k @ h", "v", "first wrong at [16,")],
    updates_the_state=[
        ("    tile.wait()\n", "", "there is a race"),
        (", transpose_left=True", "", "state is first wrong"),
    ],
    has_one_barrier=[
        ("        cuda.syncthreads()\n", "", "there is a race"),
        ("column[i]\n", "weight[i, unit]\n", "the weight is read more than once"),
    ],
    skips_silent_rows=[("y[i] != 0", "y[i] > 0", "out is first wrong")],
    reads_before_it_writes=[
        ("count=x.shape[1] - first", "count=TILE", "out of bounds"),
        (
            "            unpack(values",
            "            total = float32(0)\n            unpack(values",
            "y is first wrong at [0, 16, 0]",
        ),
    ],
    obeys_littles_law=[("math.ceil", "math.floor", "need 7 steps, not 6")],
    is_floor_cell=[
        ("relu(p[0] * state[0] + x[0])", "relu(x[0]) + p[0] * state[0]", "y is first wrong"),
        ("nr.math.relu(p[0] * state[0] + x[0])", "max(p[0] * state[0] + x[0], 0)", "it branches on a value"),
    ],
    is_floor_forward=[("x[t, channel], float32(0))", "x[t, channel], h)", "y is first wrong")],
    is_floor_backward=[("> 0 else", ">= 0 else", "d_x is first wrong"), ("t - 1,", "t,", "d_a is first wrong")],
    passes_gradcheck_and_trains=[("outputs.y", "inputs.x", "gradcheck finds other gradients")],
)
