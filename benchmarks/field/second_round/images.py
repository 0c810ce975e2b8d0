"""Segmentation, diffusion and a quantized autoencoder, on pictures of a disc."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from monai.networks.nets import UNet
from running import BATCHES
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from vector_quantize_pytorch import VectorQuantize

from .recipe import EPOCHS, Fields, Recipe, each_epoch, each_step


def discs(count: int, size: int) -> Tensor:
    """Positive inside a disc and negative outside, between -1 and 1."""
    x, y, radius = torch.rand(3, count, 1, 1, 1)
    axis = torch.linspace(-1, 1, size)
    return torch.tanh(6 * (0.3 + 0.3 * radius - torch.hypot(axis - x + 0.5, axis[:, None] - y + 0.5)))


class Segmenter(Recipe):
    rows = 4

    def __init__(self) -> None:
        super().__init__()
        self.model = UNet(2, 1, 2, channels=(4, 8, 16), strides=(2, 2), num_res_units=2)
        self.criterion = DiceCELoss(to_onehot_y=True, softmax=True)

    def draw(self, count: int) -> Fields:
        shapes = discs(count, 16)
        return {"image": shapes + 0.7 * torch.randn_like(shapes), "label": (shapes > 0).long()}

    def loss(self, batch: Fields) -> Tensor:
        return self.criterion(self.model(batch["image"]), batch["label"])

    def scores(self, batch: Fields) -> Fields:
        return {"dice": compute_dice(self.model(batch["image"]).argmax(1, keepdim=True), batch["label"]).mean()}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), 1e-2, momentum=0.95, nesterov=True, weight_decay=3e-5)
        return each_step(optimizer, lr_scheduler.PolynomialLR(optimizer, BATCHES, 0.9))


class Diffusion(Recipe):
    rows, clip = 4, 1.0

    def __init__(self) -> None:
        super().__init__()
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
        self.model = UNet2DModel(8, 1, 1, block_out_channels=(8,), layers_per_block=1, norm_num_groups=2, **blocks)
        self.noising = DDPMScheduler()

    def draw(self, count: int) -> Fields:
        return {"image": discs(count, 8)}

    def error(self, images: Tensor, times: Tensor) -> Tensor:
        noise = torch.randn_like(images)
        return F.mse_loss(self.model(self.noising.add_noise(images, noise, times), times).sample, noise)

    def loss(self, batch: Fields) -> Tensor:
        return self.error(batch["image"], torch.randint(len(self.noising), (self.rows,)))

    def scores(self, batch: Fields) -> Fields:
        return {"halfway_error": self.error(batch["image"], torch.full((self.rows,), len(self.noising) // 2))}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3)
        return each_step(optimizer, get_cosine_schedule_with_warmup(optimizer, 15, BATCHES))


class QuantizedAutoencoder(Recipe):
    """The codebook starts from k-means and follows a moving average, not a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(1, 16, 4, 2, 1), nn.GELU(), nn.Conv2d(16, 8, 4, 2, 1))
        self.quantize = VectorQuantize(8, 32, kmeans_init=True, commitment_weight=0.25, accept_image_fmap=True)
        self.decoder = nn.Sequential(nn.ConvTranspose2d(8, 16, 4, 2, 1), nn.GELU(), nn.ConvTranspose2d(16, 1, 4, 2, 1))

    def draw(self, count: int) -> Fields:
        return {"image": discs(count, 16)}

    def loss(self, batch: Fields) -> Tensor:
        codes, _, commitment = self.quantize(self.encoder(batch["image"]))
        return F.mse_loss(self.decoder(codes), batch["image"]) + commitment.sum()

    def scores(self, batch: Fields) -> Fields:
        return {"codes_in_use": torch.tensor(len(self.quantize(self.encoder(batch["image"]))[1].unique()) / 32)}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3)
        return each_epoch(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS))


RECIPES: dict[str, Callable[[], Recipe]] = {
    "monai/unet": Segmenter,
    "diffusers/ddpm": Diffusion,
    "vector-quantize-pytorch/vq-vae": QuantizedAutoencoder,
}
