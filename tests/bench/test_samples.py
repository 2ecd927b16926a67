import numpy as np

from numba_rnn._core import samples


def test_an_array_drawn_in_threads_is_normal_and_repeatable(monkeypatch):
    monkeypatch.setattr(samples, "_MANY", 1000)
    rng = np.random.default_rng(0)
    first, second = (samples.normal(rng, (101, 99), "float32") for _ in range(2))
    assert np.array_equal(first, samples.normal(np.random.default_rng(0), (101, 99), "float32"))
    assert abs(first.mean()) < 0.03 and abs(first.std() - 1) < 0.03
    assert len(np.unique([first, second])) > 0.99 * 2 * first.size  # no part repeats another
