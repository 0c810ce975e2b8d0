"""Fine-tunes a pretrained Hugging Face encoder under GradGuard.

python examples/fine_tune.py                # healthy
python examples/fine_tune.py --bug          # the embeddings come from a helper that was written for inference
"""

import argparse

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModel, AutoTokenizer

from lightning_gradguard import GradGuard

THINGS = ["film", "meal", "hotel", "book", "concert", "service", "game", "trip"]
OPINIONS = [["awful", "dull", "a waste of money", "disappointing"], ["great", "lovely", "worth it", "a delight"]]


class Sentiment(L.LightningModule):
    def __init__(self, pretrained: str, bug: bool) -> None:
        super().__init__()
        self.bug = bug
        # The pooler would never be used, and GradGuard would say so.
        self.encoder = AutoModel.from_pretrained(pretrained, add_pooling_layer=False).train()
        self.encoder.embeddings.requires_grad_(False)
        self.head = nn.Linear(self.encoder.config.hidden_size, 2)

    def embed(self, tokens: Tensor, mask: Tensor) -> Tensor:
        states = self.encoder(tokens, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    @torch.no_grad()
    def embed_for_search(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.embed(tokens, mask)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        tokens, mask, labels = batch
        embed = self.embed_for_search if self.bug else self.embed
        loss = nn.functional.cross_entropy(self.head(embed(tokens, mask)), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def reviews(pretrained: str) -> DataLoader:
    pairs = [(f"The {thing} was {word}.", label) for thing in THINGS for label in (0, 1) for word in OPINIONS[label]]
    encoded = AutoTokenizer.from_pretrained(pretrained)([text for text, _ in pairs], padding=True, return_tensors="pt")
    labels = torch.tensor([label for _, label in pairs])
    return DataLoader(TensorDataset(encoded.input_ids, encoded.attention_mask, labels), batch_size=4, shuffle=True)


def main(arguments: list[str] | None = None) -> GradGuard:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bug", action="store_true")
    parser.add_argument("--pretrained", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT-like model")
    options = parser.parse_args(arguments)
    L.seed_everything(0)
    guard = GradGuard()
    trainer = L.Trainer(max_steps=64, devices=1, callbacks=[guard], enable_checkpointing=False, log_every_n_steps=8)
    trainer.fit(Sentiment(options.pretrained, options.bug), reviews(options.pretrained))
    return guard


if __name__ == "__main__":
    main()
