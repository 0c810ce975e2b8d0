"""Probes code that is known to be right, with the limits lifted. Any failure is a false one.

Covers every layer type of ``torch.nn`` and every submodule type of three pretrained models, which need ``transformers``
and are downloaded. Name ``layers`` or some of the models to run only those.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradguard.probing.api import investigate
from lightning_gradguard.probing.calls import Call
from lightning_gradguard.probing.capture import Capture
from lightning_gradguard.probing.limits import Budget

MODELS = ("distilbert/distilgpt2", "google-t5/t5-small", "microsoft/resnet-50")
NO_LIMIT = 10**12
WITHOUT_FORWARD = {"Module", "Container", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict", "RNNBase"}
WITHOUT_FORWARD |= {"RNNCellBase"}

Recipe = tuple[tuple[Any, ...], tuple[Any, ...]]


def x(*shape: int) -> Tensor:
    return torch.randn(*shape, requires_grad=True)


def spatial_recipe(name: str, dimensions: int) -> Recipe:
    """The constructor's and the forward's arguments for a layer such as ``Conv2d``."""
    image = x(2, 4, *[6] * dimensions)
    if "MaxUnpool" in name:
        pooled, indices = getattr(nn, f"MaxPool{dimensions}d")(2, return_indices=True)(image)
        return (2,), (pooled, indices)
    by_family = {"Conv": (4, 3, 3), "Norm": (4,), "LPPool": (2, 2), "Pad": (1,), "Dropout": (), "Upsampling": (None, 2)}
    by_family = {"ConstantPad": (1, 0.5), "Fractional": (2, 3), **by_family, "Pool": (2,), "Softmax": ()}
    arguments = next((value for family, value in by_family.items() if family in name), (3,))
    return arguments[name.startswith("Lazy") :], (image,)


def recipes() -> dict[str, Recipe]:
    """Those of the layers that take more than one tensor of any shape."""
    rows, other, steps, image = x(4, 6), x(4, 6), x(5, 2, 8), x(2, 4, 6, 6)
    labels, signs, shares = torch.randint(6, (4,)), torch.randn(4, 6).sign(), torch.rand(4, 6)
    tokens, lengths = torch.randint(1, 8, (2, 3)), torch.tensor([3, 3])
    return {
        **dict.fromkeys(["RNN", "LSTM", "GRU"], ((8, 4), (steps,))),
        **dict.fromkeys(["RNNCell", "LSTMCell", "GRUCell", "Linear"], ((6, 4), (rows,))),
        **dict.fromkeys(["LayerNorm", "RMSNorm", "SyncBatchNorm", "LazyLinear"], ((6,), (rows,))),
        **dict.fromkeys(["Embedding", "EmbeddingBag"], ((8, 4), (tokens,))),
        **dict.fromkeys(["CrossEntropyLoss", "NLLLoss", "MultiMarginLoss"], ((), (rows, labels))),
        **dict.fromkeys(["L1Loss", "MSELoss", "HuberLoss", "SmoothL1Loss"], ((), (rows, other))),
        **dict.fromkeys(["CosineSimilarity", "PairwiseDistance"], ((), (rows, other))),
        **dict.fromkeys(["BCEWithLogitsLoss", "KLDivLoss", "PoissonNLLLoss"], ((), (rows, shares))),
        **dict.fromkeys(["HingeEmbeddingLoss", "SoftMarginLoss", "MultiLabelSoftMarginLoss"], ((), (rows, signs))),
        **dict.fromkeys(["TripletMarginLoss", "TripletMarginWithDistanceLoss"], ((), (rows, other, x(4, 6)))),
        **dict.fromkeys(["PixelShuffle", "PixelUnshuffle", "ChannelShuffle", "Unfold"], ((2,), (image,))),
        "AdaptiveLogSoftmaxWithLoss": ((6, 6, [3], 2.0), (rows, labels)),
        "BCELoss": ((), (rows.sigmoid(), shares)),
        "Bilinear": ((6, 6, 3), (rows, other)),
        "CTCLoss": ((), (steps.log_softmax(2), tokens, lengths + 2, lengths)),
        "CosineEmbeddingLoss": ((), (rows, other, signs[:, 0])),
        "DataParallel": ((nn.Linear(6, 4),), (rows,)),
        "Fold": ((3, 2), (x(2, 8, 4),)),
        "GaussianNLLLoss": ((), (rows, other, x(4, 6).exp())),
        "GroupNorm": ((2, 4), (image,)),
        "LinearCrossEntropyLoss": ((6, 6), (rows, labels)),
        "LocalResponseNorm": ((2,), (image,)),
        "MarginRankingLoss": ((), (rows, other, signs)),
        "MultiLabelMarginLoss": ((), (rows, torch.tensor([[2, 0, -1, 0, 0, 0]] * 4))),
        "MultiheadAttention": ((8, 2), (steps, steps, steps)),
        "NLLLoss2d": ((), (image, torch.randint(4, (2, 6, 6)))),
        "Sequential": ((nn.Linear(6, 4), nn.ReLU()), (rows,)),
        "Threshold": ((0.1, 2.0), (rows,)),
        "Transformer": ((8, 2, 1, 1, 16), (steps, x(3, 2, 8))),
        "TransformerDecoder": ((nn.TransformerDecoderLayer(8, 2, 16), 2), (steps, x(3, 2, 8))),
        "TransformerDecoderLayer": ((8, 2, 16), (steps, x(3, 2, 8))),
        "TransformerEncoder": ((nn.TransformerEncoderLayer(8, 2, 16), 2), (steps,)),
        "TransformerEncoderLayer": ((8, 2, 16), (steps,)),
        "Unflatten": ((1, (2, 3)), (rows,)),
        "Upsample": ((None, 2), (image,)),
    }


def layer_calls() -> Iterator[Call]:
    special = recipes()
    for name, kind in sorted(vars(nn).items()):
        if not isinstance(kind, type) or not issubclass(kind, nn.Module) or name in WITHOUT_FORWARD:
            continue
        if name in special:
            arguments, inputs = special[name]
        elif name[-2:] in ("1d", "2d", "3d"):
            arguments, inputs = spatial_recipe(name, int(name[-2]))
        else:
            arguments, inputs = (), (x(4, 6),)
        layer = kind(*arguments)
        layer(*inputs)  # proves the recipe, and builds a lazy layer
        yield Call(layer, inputs, {})


def model_calls(name: str) -> Iterator[Call]:
    """The first call of each type of submodule, in training mode."""
    import transformers

    model = transformers.AutoModel.from_pretrained(name).train()
    tokens = torch.randint(1, 1000, (2, 8))
    inputs = {"pixel_values": torch.randn(2, 3, 64, 64)} if "resnet" in name else {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens[:, :5]
    with ExitStack() as hooks:
        captures = [hooks.enter_context(Capture(module, NO_LIMIT)) for module in model.modules()]
        model(**inputs)
    calls = [capture.call for capture in reversed(captures) if capture.call is not None]
    yield from {type(call.target): call for call in calls}.values()


def main() -> int:
    failures = 0
    for group in sys.argv[1:] or ("layers", *MODELS):
        torch.manual_seed(0)
        verdicts: Counter[str] = Counter()
        for call in layer_calls() if group == "layers" else model_calls(group):
            judgement = investigate(call, Budget(math.inf, NO_LIMIT))
            verdicts[judgement.verdict] += 1
            if judgement.verdict != "passed":
                print(f"  {call.name} {judgement.verdict}: {judgement.reason}", flush=True)
        print(f"{group}: {verdicts.total()} types, {dict(verdicts)}", flush=True)
        failures += verdicts["failed"]
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
