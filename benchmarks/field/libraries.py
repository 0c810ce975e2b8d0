"""Models of four libraries that are built on Lightning, each trained as its library's manual does it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import chemprop
import darts
import darts.models
import lightning as L
import neuralforecast
import neuralforecast.models
import numpy as np
import pandas as pd
import pytorch_forecasting
import pytorch_lightning
from neuralforecast.losses.pytorch import DistributionLoss
from running import BATCHES, VALIDATE_EVERY, with_checkpoints
from torch import nn

PAST, FUTURE = 12, 4


def seasons() -> pd.DataFrame:
    time = np.arange(120)
    waves = [3 + np.sin(time * np.pi / 6 + shift) + 0.1 * np.random.randn(len(time)) for shift in range(4)]
    return pd.concat(
        [pd.DataFrame({"unique_id": str(index), "ds": time, "y": wave}) for index, wave in enumerate(waves)],
        ignore_index=True,
    )


def with_pytorch_forecasting(kind: str, callbacks: list[Any], covariates: bool = True, **settings: Any) -> nn.Module:
    frame = seasons().assign(phase=lambda frame: np.sin(frame.ds * np.pi / 6))
    known = {"time_varying_known_reals": ["phase"], "static_categoricals": ["unique_id"]} if covariates else {}
    data = pytorch_forecasting.TimeSeriesDataSet(
        frame,
        time_idx="ds",
        target="y",
        group_ids=["unique_id"],
        max_encoder_length=PAST,
        max_prediction_length=FUTURE,
        time_varying_unknown_reals=["y"],
        target_normalizer=pytorch_forecasting.GroupNormalizer(groups=["unique_id"]),
        **known,
    )
    model = getattr(pytorch_forecasting, kind).from_dataset(data, learning_rate=3e-3, **settings)
    trainer = L.Trainer(**with_checkpoints(callbacks), max_steps=BATCHES, limit_val_batches=2, gradient_clip_val=0.1)
    trainer.fit(model, data.to_dataloader(batch_size=8), data.to_dataloader(train=False, batch_size=8))
    return model


def with_darts(kind: str, callbacks: list[Any], **settings: Any) -> nn.Module:
    series = [
        darts.TimeSeries.from_values(part.y.to_numpy("float32") - 3) for _, part in seasons().groupby("unique_id")
    ]
    model = getattr(darts.models, kind)(
        input_chunk_length=PAST,
        output_chunk_length=FUTURE,
        batch_size=8,
        random_state=0,
        pl_trainer_kwargs={**with_checkpoints(callbacks, pytorch_lightning), "max_steps": BATCHES},
        **settings,
    )
    return model.fit(series, val_series=[each[-30:] for each in series]).model


def with_neuralforecast(kind: str, callbacks: list[Any], **settings: Any) -> nn.Module:
    model = getattr(neuralforecast.models, kind)(
        h=FUTURE,
        input_size=PAST,
        max_steps=BATCHES,
        windows_batch_size=16,
        val_check_steps=VALIDATE_EVERY,
        **with_checkpoints(callbacks, pytorch_lightning),
        **settings,
    )
    forecaster = neuralforecast.NeuralForecast([model], freq=1)
    forecaster.fit(seasons(), val_size=2 * FUTURE)
    return forecaster.models[0]


def with_chemprop(passing: str, head: str, callbacks: list[Any]) -> nn.Module:
    chains = ["C" + "".join(np.random.choice(["C", "CO", "CN", "C(F)"], np.random.randint(1, 5))) for _ in range(200)]
    targets = [float("O" in chain) if "Classification" in head else len(chain) / 4 - 1.5 for chain in chains]
    points = [chemprop.data.MoleculeDatapoint.from_smi(c, np.array([y])) for c, y in zip(chains, targets, strict=True)]
    data = chemprop.data.MoleculeDataset(points)
    data.cache = True
    predictor = getattr(chemprop.nn, head)(input_dim=32, hidden_dim=32)
    model = chemprop.models.MPNN(getattr(chemprop.nn, passing)(d_h=32), chemprop.nn.MeanAggregation(), predictor, True)
    trainer = L.Trainer(**with_checkpoints(callbacks), max_epochs=BATCHES // 25)
    held_out = chemprop.data.build_dataloader(chemprop.data.MoleculeDataset(points[:16]), batch_size=8, shuffle=False)
    trainer.fit(model, chemprop.data.build_dataloader(data, batch_size=8, seed=0), held_out)
    return model


MODELS: dict[str, Callable[[list[Any]], nn.Module]] = {
    "pytorch-forecasting/tft": partial(with_pytorch_forecasting, "TemporalFusionTransformer", hidden_size=8),
    "pytorch-forecasting/deepar": partial(with_pytorch_forecasting, "DeepAR", hidden_size=8),
    "pytorch-forecasting/nbeats": partial(
        with_pytorch_forecasting, "NBeats", covariates=False, widths=[8, 16], num_blocks=[1, 1]
    ),
    "pytorch-forecasting/nhits": partial(with_pytorch_forecasting, "NHiTS", hidden_size=16),
    "darts/nbeats": partial(with_darts, "NBEATSModel", num_stacks=2, num_layers=2, layer_widths=16),
    "darts/tcn": partial(with_darts, "TCNModel"),
    "darts/tide": partial(with_darts, "TiDEModel", hidden_size=16),
    "darts/transformer": partial(
        with_darts, "TransformerModel", d_model=8, num_encoder_layers=1, num_decoder_layers=1, dim_feedforward=16
    ),
    "darts/tft": partial(with_darts, "TFTModel", hidden_size=8, num_attention_heads=2, add_relative_index=True),
    "neuralforecast/tide": partial(with_neuralforecast, "TiDE", hidden_size=16),
    "neuralforecast/nhits": partial(with_neuralforecast, "NHITS", mlp_units=[[16, 16]] * 3),
    "neuralforecast/patchtst": partial(
        with_neuralforecast, "PatchTST", encoder_layers=1, n_heads=2, hidden_size=16, patch_len=4, stride=4
    ),
    "neuralforecast/deepar": partial(
        with_neuralforecast, "DeepAR", lstm_hidden_size=8, loss=DistributionLoss("StudentT")
    ),
    "neuralforecast/tft": partial(with_neuralforecast, "TFT", hidden_size=8, n_head=2),
    "chemprop/bonds": partial(with_chemprop, "BondMessagePassing", "RegressionFFN"),
    "chemprop/atoms": partial(with_chemprop, "AtomMessagePassing", "BinaryClassificationFFN"),
}
