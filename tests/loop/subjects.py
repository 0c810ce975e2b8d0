"""A model and loops with no Lightning in them."""

import hashlib
import random

import torch
from kit import classification
from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    def __init__(self, cut=False):
        super().__init__()
        self.cut = cut
        self.encoder, self.head = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1)), nn.Linear(16, 3)

    def forward(self, x):
        features = self.encoder(x)
        return self.head(features.detach() if self.cut else features)  # here


def usual(model, epochs=4):
    optimizer, data = torch.optim.Adam(model.parameters(), 1e-2), classification()
    for _ in range(epochs):
        for x, y in data:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


def state_of(model):
    digest = hashlib.sha256(repr((random.random(), torch.rand(1).item())).encode())
    for value in model.state_dict().values():
        digest.update(value.numpy().tobytes())
    return digest.hexdigest()
