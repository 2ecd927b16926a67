"""Cells learn real data: scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998), read row by row."""

import pytest
import torch

from numba_rnn import cells, nn

datasets = pytest.importorskip("sklearn.datasets")
HIDDEN = 96
EPOCHS = 25


class Spiking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.in_proj = torch.nn.Linear(8, HIDDEN)
        self.weight = torch.nn.Parameter(torch.randn(1, 1, HIDDEN, HIDDEN) / HIDDEN**0.5 / 2)
        self.decay_and_threshold = torch.nn.Parameter(torch.tensor([[0.8], [0.5]]).repeat(1, HIDDEN))

    def forward(self, x):
        spikes, _ = cells.lif(self.in_proj(x)[:, :, None], self.weight, self.decay_and_threshold)
        assert ((spikes == 0) | (spikes == 1)).all()
        return spikes.mean(1)


class LastOutput(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


@pytest.mark.slow
@pytest.mark.parametrize("make", [Spiking, lambda: LastOutput(8, HIDDEN)], ids=["spiking", "lstm"])
def test_reaches_ninety_percent(device, make):
    torch.manual_seed(0)
    digits = datasets.load_digits()
    images = torch.tensor(digits.images / 8 - 1, dtype=torch.float32, device=device)
    labels = torch.tensor(digits.target, device=device)
    held_out, training = torch.randperm(len(labels)).tensor_split([360])
    model = torch.nn.Sequential(make(), torch.nn.Linear(HIDDEN, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    # Spikes amplify rounding. At a constant rate, another order of the sums moves the accuracy by up to four points.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in training[torch.randperm(len(training))].split(64):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch], label_smoothing=0.1).backward()
            optimizer.step()
        schedule.step()
    accuracy = (model(images[held_out]).argmax(1) == labels[held_out]).float().mean().item()
    print(f"{accuracy:.1%}")
    assert accuracy >= 0.9
