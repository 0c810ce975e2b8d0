"""Neural operators, a neural ODE, an equivariant potential, Gaussian processes and a flow for posteriors."""

from collections.abc import Callable
from typing import Any

import gpytorch
import torch
import zuko
from e3nn.nn.models.v2106.gate_points_networks import SimpleNetwork
from neuralop import H1Loss, LpLoss
from neuralop.models import FNO, TFNO
from neuralop.training import AdamW
from running import BATCHES
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torchdiffeq import odeint_adjoint

from .recipe import EPOCH, EPOCHS, Fields, Recipe, each_epoch, each_step, on_plateau


class Heat(Recipe):
    """Maps a periodic field to what diffusion leaves of it."""

    rows = 8

    def __init__(self, kind: type[nn.Module], grid: tuple[int, ...], **settings: Any) -> None:
        super().__init__()
        self.grid, self.sobolev, self.relative = grid, H1Loss(d=len(grid)), LpLoss(d=len(grid), reduction="mean")
        self.model = kind(in_channels=1, out_channels=1, hidden_channels=8, n_layers=2, **settings)

    def draw(self, count: int) -> Fields:
        waves = torch.meshgrid(*(torch.fft.fftfreq(size, 1 / size) for size in self.grid), indexing="ij")
        squared, axes = sum(wave**2 for wave in waves), tuple(range(-len(self.grid), 0))
        start = torch.randn(count, 1, *self.grid, dtype=torch.cfloat) / (1 + squared)
        before, after = (torch.fft.ifftn(start * torch.exp(-time * squared), dim=axes).real for time in (0, 0.3))
        return {"x": before / before.std(), "y": after / after.std()}

    def loss(self, batch: Fields) -> Tensor:
        return self.sobolev(self.model(batch["x"]), batch["y"])

    def scores(self, batch: Fields) -> Fields:
        return {"l2": self.relative(self.model(batch["x"]), batch["y"])}

    def configure_optimizers(self) -> Any:
        optimizer = AdamW(self.parameters(), lr=8e-3, weight_decay=1e-4)
        return each_epoch(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS))


class Velocity(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))

    def forward(self, time: Tensor, state: Tensor) -> Tensor:
        return self.layers(state)


class Oscillator(Recipe):
    """Learns a damped oscillator from pairs of states, with an adaptive solver and the adjoint method."""

    def __init__(self) -> None:
        super().__init__()
        self.velocity = Velocity()
        self.register_buffer("times", torch.tensor([0.0, 0.4]))

    def draw(self, count: int) -> Fields:
        flow = torch.matrix_exp(self.times[:, None, None] * torch.tensor([[-0.2, -1.5], [1.5, -0.2]]))
        return {"path": (torch.randn(count, 2) @ flow).transpose(0, 1)}

    def forward(self, start: Tensor) -> Tensor:
        return odeint_adjoint(self.velocity, start, self.times, rtol=1e-2, atol=1e-3, method="bosh3").transpose(0, 1)

    def loss(self, batch: Fields) -> Tensor:
        return F.l1_loss(self(batch["path"][:, 0]), batch["path"])

    def scores(self, batch: Fields) -> Fields:
        return {"end_error": (self(batch["path"][:, 0]) - batch["path"])[:, -1].norm(dim=-1).mean()}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.RMSprop(self.parameters(), 3e-3)
        return each_step(optimizer, lr_scheduler.ExponentialLR(optimizer, 0.99))


class Potential(Recipe):
    """Fits energies and forces of four atoms joined by springs. The forces are the energy's gradient."""

    rows, clip, inference_mode = 8, 10.0, False

    def __init__(self) -> None:
        super().__init__()
        self.model = SimpleNetwork("2x0e", "0e", max_radius=3.0, num_neighbors=3, num_nodes=4, mul=4, layers=1, lmax=1)

    def draw(self, count: int) -> Fields:
        corners = 0.5 * torch.tensor([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
        places = (corners + 0.15 * torch.randn(count, 4, 3)).requires_grad_()
        kinds = torch.randint(2, (count, 4))
        one, other = torch.triu_indices(4, 4, 1)
        rest = 1.35 + 0.05 * (kinds[:, one] + kinds[:, other])
        energy = ((places[:, one] - places[:, other]).norm(dim=-1) - rest).square().sum(1)
        (slope,) = torch.autograd.grad(energy.sum(), places)
        return {
            "places": places.detach(),
            "kinds": F.one_hot(kinds).float(),
            "energy": energy.detach(),
            "force": -slope,
        }

    @torch.enable_grad()
    def forward(self, batch: Fields) -> tuple[Tensor, Tensor]:
        places = batch["places"].clone().requires_grad_()
        molecule = torch.arange(len(places)).repeat_interleave(4)
        energy = self.model({"pos": places.flatten(0, 1), "x": batch["kinds"].flatten(0, 1), "batch": molecule})[:, 0]
        return energy, -torch.autograd.grad(energy.sum(), places, create_graph=self.training)[0]

    def loss(self, batch: Fields) -> Tensor:
        energy, force = self(batch)
        return F.mse_loss(energy, batch["energy"]) + 10 * F.mse_loss(force, batch["force"])

    def scores(self, batch: Fields) -> Fields:
        return {"force_mae": F.l1_loss(self(batch)[1], batch["force"])}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 3e-2, amsgrad=True)
        return each_step(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, BATCHES))


def ripples(count: int) -> Fields:
    x = 2 * torch.rand(count, 2) - 1
    return {"x": x, "y": torch.sin(3 * x[:, 0]) + x[:, 1] ** 2 + 0.2 * torch.randn(count)}


class SparseProcess(gpytorch.models.ApproximateGP):
    def __init__(self, points: Tensor) -> None:
        posterior = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, posterior))
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=2))

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class VariationalRegression(Recipe):
    rows = 32

    def __init__(self) -> None:
        super().__init__()
        self.process, self.likelihood = SparseProcess(ripples(16)["x"]), gpytorch.likelihoods.GaussianLikelihood()
        self.elbo = gpytorch.mlls.VariationalELBO(self.likelihood, self.process, num_data=EPOCH * self.rows)

    def draw(self, count: int) -> Fields:
        return ripples(count)

    def loss(self, batch: Fields) -> Tensor:
        return -self.elbo(self.process(batch["x"]), batch["y"])

    def scores(self, batch: Fields) -> Fields:
        return {"mae": gpytorch.metrics.mean_absolute_error(self.likelihood(self.process(batch["x"])), batch["y"])}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 0.03)
        return each_step(optimizer, lr_scheduler.MultiStepLR(optimizer, [BATCHES * 3 // 4]))


class DeepKernel(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        bounds = gpytorch.utils.grid.ScaleToBounds(-1.0, 1.0)
        self.features = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2), bounds)
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=2))

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        features = self.features(x)
        return gpytorch.distributions.MultivariateNormal(self.mean(features), self.kernel(features))


class ExactRegression(Recipe):
    """Every batch is the whole training set."""

    rows = 96

    def __init__(self) -> None:
        super().__init__()
        self.known = ripples(self.rows)
        self.process = DeepKernel(**self.known)
        self.evidence = gpytorch.mlls.ExactMarginalLogLikelihood(self.process.likelihood, self.process)

    def prepare_data(self) -> None:
        self.held_out_rows = self.examples(self.rows)

    def draw(self, count: int) -> Fields:
        return ripples(count)

    def train_dataloader(self) -> Any:
        return torch.utils.data.DataLoader([self.known] * EPOCH, batch_size=None)

    def loss(self, batch: Fields) -> Tensor:
        return -self.evidence(self.process(batch["x"]), batch["y"])

    def scores(self, batch: Fields) -> Fields:
        return {"mae": F.l1_loss(self.process(batch["x"]).mean, batch["y"])}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 0.02)
        return each_epoch(optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9))


class Posterior(Recipe):
    """A spline flow infers the two parameters of a simulator from what it put out."""

    rows, clip = 64, 1.0

    def __init__(self) -> None:
        super().__init__()
        self.flow = zuko.flows.NSF(features=2, context=2, transforms=2, hidden_features=[32, 32])

    def draw(self, count: int) -> Fields:
        cause = torch.randn(count, 2)
        effect = torch.stack([cause[:, 0].abs(), cause.sum(1)], 1)
        return {"cause": cause, "effect": effect + 0.2 * torch.randn(count, 2)}

    def loss(self, batch: Fields) -> Tensor:
        return -self.flow(batch["effect"]).log_prob(batch["cause"]).mean()

    def scores(self, batch: Fields) -> Fields:
        return {"mae": F.l1_loss(self.flow(batch["effect"]).sample(), batch["cause"])}

    def configure_optimizers(self) -> Any:
        return on_plateau(torch.optim.AdamW(self.parameters(), 3e-3))


RECIPES: dict[str, Callable[[], Recipe]] = {
    "neuraloperator/fno": lambda: Heat(FNO, (32,), n_modes=(12,)),
    "neuraloperator/tfno": lambda: Heat(TFNO, (12, 12), n_modes=(6, 6), rank=0.4),
    "torchdiffeq/adjoint": Oscillator,
    "e3nn/potential": Potential,
    "gpytorch/svgp": VariationalRegression,
    "gpytorch/deep-kernel": ExactRegression,
    "zuko/nsf": Posterior,
}
