"""Recognition, separation and enhancement of synthetic voices, with conformer and asteroid-filterbanks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from asteroid_filterbanks import STFTFB, Encoder, ParamSincFB, make_enc_dec, transforms
from asteroid_filterbanks.pcen import PCEN
from conformer import Conformer
from running import BATCHES
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from .recipe import Fields, Recipe, accuracy, each_epoch, each_step, on_plateau

RATE, SAMPLES, PHONES, BANDS, SPEAKERS = 8000, 512, 8, 16, 4


def voice(pitch: Tensor) -> Tensor:
    """Three harmonics of each pitch, in Hz, at random phases and loudness."""
    harmonics = torch.arange(1.0, 4.0)[:, None]
    angle = 2 * math.pi * (pitch[:, None, None] * harmonics * torch.arange(SAMPLES) / RATE)
    waves = torch.sin(angle + 2 * math.pi * torch.rand(len(pitch), 3, 1)) / harmonics
    return waves.sum(1) * torch.empty(len(pitch), 1).uniform_(0.2, 0.5)


def speakers(count: int) -> Fields:
    labels = torch.randint(SPEAKERS, (count,))
    wave = voice(200 + 150 * labels + 25 * torch.randn(count))
    return {"wave": wave + 0.2 * torch.randn_like(wave), "labels": labels}


def si_snr(estimate: Tensor, target: Tensor) -> Tensor:
    estimate, target = estimate - estimate.mean(-1, keepdim=True), target - target.mean(-1, keepdim=True)
    signal = target * (estimate * target).sum(-1, keepdim=True) / (target.square().sum(-1, keepdim=True) + 1e-8)
    return 10 * torch.log10(signal.square().sum(-1) / ((estimate - signal).square().sum(-1) + 1e-8) + 1e-8)


class Recognizer(Recipe):
    """CTC over padded utterances of three to five phones, with the Noam schedule."""

    rows, clip = 8, 5.0

    def __init__(self) -> None:
        super().__init__()
        self.spectra = torch.randn(PHONES, BANDS)
        self.subsample = nn.Sequential(nn.Conv1d(BANDS, 24, 3, stride=2, padding=1), nn.ReLU())
        self.encoder = Conformer(24, depth=2, dim_head=12, heads=2, ff_mult=2, conv_kernel_size=5)
        self.head = nn.Linear(24, PHONES)

    def draw(self, count: int) -> Fields:
        lengths = torch.randint(3, 6, (count,))
        real = torch.arange(5) < lengths[:, None]
        phones = (1 + torch.randint(1, PHONES - 1, (count, 5)).cumsum(1) % (PHONES - 1)) * real
        frames = self.spectra[phones].repeat_interleave(6, 1) + 0.7 * torch.randn(count, 30, BANDS)
        return {"frames": frames * real.repeat_interleave(6, 1)[..., None], "phones": phones, "lengths": lengths}

    def forward(self, frames: Tensor) -> Tensor:
        return self.head(self.encoder(self.subsample(frames.mT).mT)).log_softmax(-1)

    def loss(self, batch: Fields) -> Tensor:
        lengths = batch["lengths"]
        return F.ctc_loss(self(batch["frames"]).transpose(0, 1), batch["phones"], 3 * lengths, lengths)

    def scores(self, batch: Fields) -> Fields:
        wrong = []
        for path, phones, n in zip(self(batch["frames"]).argmax(-1), batch["phones"], batch["lengths"], strict=True):
            heard = path[: 3 * n].unique_consecutive()
            wrong.append(heard[heard > 0].tolist() != phones[:n].tolist())
        return {"sentence_error": torch.tensor(wrong).float().mean()}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 5e-3, betas=(0.9, 0.98), eps=1e-9, weight_decay=1e-6)
        return each_step(optimizer, lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 25, 5 / (n + 1) ** 0.5)))


class SpeakerClassifier(Recipe):
    def draw(self, count: int) -> Fields:
        return speakers(count)

    def loss(self, batch: Fields) -> Tensor:
        return F.cross_entropy(self(batch["wave"]), batch["labels"], label_smoothing=0.1)

    def scores(self, batch: Fields) -> Fields:
        return {"accuracy": accuracy(self(batch["wave"]), batch["labels"])}


class SpeakerConformer(SpeakerClassifier):
    """A log spectrum, a conformer, and pooling to a mean and a deviation."""

    def __init__(self) -> None:
        super().__init__()
        self.spectrum = Encoder(STFTFB(128, 128, stride=32, sample_rate=RATE))
        self.project = nn.Sequential(nn.BatchNorm1d(65), nn.Conv1d(65, 16, 1))
        self.encoder = Conformer(16, depth=1, dim_head=8, heads=2, ff_mult=2, conv_kernel_size=5)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(32, SPEAKERS))

    def forward(self, wave: Tensor) -> Tensor:
        features = transforms.mag(self.spectrum(wave[:, None])).add(1e-3).log()
        frames = self.encoder(self.project(features).mT)
        return self.head(torch.cat([frames.mean(1), frames.std(1)], -1))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.05)
        return each_step(optimizer, lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=BATCHES))


class SincNet(SpeakerClassifier):
    """Band-pass filters whose edges are learned, on the raw wave."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.InstanceNorm1d(1, affine=True)
        self.filters = Encoder(ParamSincFB(16, 65, stride=4, sample_rate=RATE))
        self.layers = nn.Sequential(
            nn.MaxPool1d(3),
            nn.BatchNorm1d(16),
            nn.LeakyReLU(),
            nn.Conv1d(16, 16, 5),
            nn.MaxPool1d(3),
            nn.BatchNorm1d(16),
            nn.LeakyReLU(),
        )
        self.head = nn.Linear(16, SPEAKERS)

    def forward(self, wave: Tensor) -> Tensor:
        return self.head(self.layers(self.filters(self.norm(wave[:, None])).abs()).mean(-1))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.RMSprop(self.parameters(), 1e-3, alpha=0.95)
        return each_epoch(optimizer, lr_scheduler.ExponentialLR(optimizer, 0.95))


class Separator(Recipe):
    """Conv-TasNet: learned filters, masks from dilated convolutions, and the better of the two assignments."""

    rows, clip = 8, 5.0

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = make_enc_dec("free", n_filters=32, kernel_size=16, stride=8)
        self.bottleneck = nn.Sequential(nn.GroupNorm(1, 32), nn.Conv1d(32, 16, 1))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(16, 32, 1),
                nn.PReLU(),
                nn.GroupNorm(1, 32),
                nn.Conv1d(32, 32, 3, padding=dilation, dilation=dilation, groups=32),
                nn.PReLU(),
                nn.GroupNorm(1, 32),
                nn.Conv1d(32, 16, 1),
            )
            for dilation in (1, 2)
        )
        self.masks = nn.Sequential(nn.PReLU(), nn.Conv1d(16, 64, 1), nn.Sigmoid(), nn.Unflatten(1, (2, 32)))

    def draw(self, count: int) -> Fields:
        sources = torch.stack([voice(torch.empty(count).uniform_(low, 1.4 * low)) for low in (120, 800)], 1)
        return {"mixture": sources.sum(1, keepdim=True), "sources": sources}

    def forward(self, mixture: Tensor) -> Tensor:
        frames = self.encoder(mixture)
        hidden = self.bottleneck(frames)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.decoder(self.masks(hidden) * frames[:, None])

    def loss(self, batch: Fields) -> Tensor:
        estimates, sources = self(batch["mixture"]), batch["sources"]
        return -torch.maximum(si_snr(estimates, sources).mean(1), si_snr(estimates.flip(1), sources).mean(1)).mean()

    def scores(self, batch: Fields) -> Fields:
        return {"si_snr_gain": -self.loss(batch) - si_snr(batch["mixture"], batch["sources"]).mean()}

    def configure_optimizers(self) -> Any:
        return on_plateau(torch.optim.Adam(self.parameters(), 3e-3))


class Denoiser(Recipe):
    """A GRU masks a fixed STFT, which it sees through a learned energy normalization."""

    rows, clip = 8, 5.0

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = make_enc_dec("stft", n_filters=64, kernel_size=64, stride=32, sample_rate=RATE)
        self.normalize = PCEN(trainable=True)
        self.gru = nn.GRU(33, 32, batch_first=True, bidirectional=True)
        self.mask = nn.Sequential(nn.Linear(64, 33), nn.Sigmoid())

    def draw(self, count: int) -> Fields:
        clean = voice(torch.empty(count).uniform_(150, 600))
        return {"noisy": clean + 0.3 * torch.randn_like(clean), "clean": clean}

    def forward(self, noisy: Tensor) -> Tensor:
        spectrum = self.encoder(noisy[:, None])
        mask = self.mask(self.gru(self.normalize(transforms.mag(spectrum)).mT)[0]).mT
        return self.decoder(transforms.apply_mag_mask(spectrum, mask))[:, 0]

    def loss(self, batch: Fields) -> Tensor:
        return -si_snr(self(batch["noisy"]), batch["clean"]).mean()

    def scores(self, batch: Fields) -> Fields:
        return {"si_snr_gain": -self.loss(batch) - si_snr(batch["noisy"], batch["clean"]).mean()}

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 5e-3, weight_decay=1e-5)
        return each_epoch(optimizer, lr_scheduler.StepLR(optimizer, 2, 0.7))


RECIPES: dict[str, Callable[[], Recipe]] = {
    "conformer/ctc": Recognizer,
    "conformer/speakers": SpeakerConformer,
    "asteroid-filterbanks/sincnet": SincNet,
    "asteroid-filterbanks/tasnet": Separator,
    "asteroid-filterbanks/denoiser": Denoiser,
}
