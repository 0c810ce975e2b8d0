"""`explain`, `probe` and `watch` in a plain PyTorch loop, with no Trainer."""

import torch
from torch import Tensor, nn

from lightning_gradguard import GradGuard, explain, probe


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
        self.decoder = nn.Linear(4, 8)

    def forward(self, x: Tensor) -> Tensor:
        code = torch.distributions.Normal(self.encoder(x), 0.1).sample()  # should be rsample()
        return self.decoder(code)


def main() -> None:
    torch.manual_seed(0)
    model, data = Autoencoder(), torch.randn(50, 32, 8)

    def loss_of(x: Tensor) -> Tensor:
        return nn.functional.mse_loss(model(x), x)

    for finding in explain(model, lambda: loss_of(data[0])):
        print(finding)
    print(probe(model.encoder, data[0]))

    optimizer = torch.optim.Adam(model.parameters())
    with GradGuard().watch(model):
        for x in data:
            optimizer.zero_grad()
            loss_of(x).backward()
            optimizer.step()


if __name__ == "__main__":
    main()
