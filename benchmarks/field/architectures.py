"""Tiny transformers architectures, each with a synthetic task that it can learn."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import lightning as L
import torch
import transformers
from running import BATCHES, with_checkpoints
from torch import Tensor
from torch.utils.data import DataLoader

Fields = dict[str, Tensor]
ROWS, HELD_OUT, WORDS, LENGTH, CLASSES = 400, 16, 24, 8, 3


def counting() -> Fields:
    tokens = 4 + (torch.randint(WORDS, (ROWS, 1)) + torch.arange(LENGTH)) % (WORDS - 4)
    return {"input_ids": tokens, "labels": tokens}


def masked() -> Fields:
    tokens = counting()["input_ids"]
    return {"input_ids": tokens.masked_fill(torch.rand(tokens.shape) < 0.2, 3), "labels": tokens}


def padded_sentences() -> Fields:
    tokens = counting()["input_ids"]
    real = torch.arange(LENGTH) < torch.randint(5, LENGTH + 1, (ROWS, 1))
    return {"input_ids": tokens * real, "attention_mask": real.long(), "labels": (tokens[:, 0] - 4) // 7}


def patterns(field: str, *shape: int) -> Callable[[], Fields]:
    def make() -> Fields:
        labels = torch.randint(CLASSES, (ROWS,))
        return {field: torch.randn(CLASSES, *shape)[labels] + torch.randn(ROWS, *shape), "labels": labels}

    return make


def speech() -> Fields:
    fields = patterns("input_features", 8, 16)()
    return {**fields, "labels": 4 + 5 * fields["labels"][:, None] + torch.arange(4)}


IMAGES, WAVES = patterns("pixel_values", 3, 16, 16), patterns("input_values", 160)
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = {**TOKENS, **LAYERS, "max_position_embeddings": 16}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 8}
LABELS = {"num_labels": CLASSES}
SEQ2SEQ = {**TOKENS, "d_model": 16, "decoder_start_token_id": 1}
T5 = {**SEQ2SEQ, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
BART = {
    **SEQ2SEQ,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
}
STAGES = {**LABELS, "depths": [1, 1], "hidden_sizes": [8, 16]}
SWIN = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}
RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8, "pooler_hidden_size": 16}
WAV2VEC = {
    **LAYERS,
    **LABELS,
    "conv_dim": [8, 8],
    "conv_kernel": [10, 3],
    "conv_stride": [5, 2],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_length": 2,
    "classifier_proj_size": 16,
}
WHISPER = {**BART, "num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 8}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
SWITCH = {"num_layers": 2, "num_decoder_layers": 1, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 0}

ARCHITECTURES: dict[str, tuple[str, dict[str, Any], Callable[[], Fields]]] = {
    "bert": ("BertForSequenceClassification", {**TEXT, **LABELS}, padded_sentences),
    "roberta": ("RobertaForMaskedLM", TEXT, masked),
    "albert": ("AlbertForMaskedLM", {**TEXT, "embedding_size": 8}, masked),
    "electra": ("ElectraForSequenceClassification", {**TEXT, **LABELS, "embedding_size": 8}, padded_sentences),
    "deberta-v2": ("DebertaV2ForSequenceClassification", {**TEXT, **LABELS, **RELATIVE}, padded_sentences),
    "modernbert": ("ModernBertForMaskedLM", {**TEXT, "cls_token_id": 1, "sep_token_id": 2}, masked),
    "gpt2": ("GPT2LMHeadModel", {**TOKENS, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}, counting),
    "llama": ("LlamaForCausalLM", DECODER, counting),
    "gemma2": ("Gemma2ForCausalLM", DECODER, counting),
    "gpt-neox": ("GPTNeoXForCausalLM", TEXT, counting),
    "bloom": ("BloomForCausalLM", {**TOKENS, "hidden_size": 16, "n_layer": 2, "n_head": 2}, counting),
    "t5": ("T5ForConditionalGeneration", T5, counting),
    "bart": ("BartForConditionalGeneration", {**BART, "max_position_embeddings": 16}, counting),
    "pegasus": ("PegasusForConditionalGeneration", {**BART, "max_position_embeddings": 16}, counting),
    "marian": ("MarianMTModel", {**BART, "max_position_embeddings": 16}, counting),
    "mixtral": ("MixtralForCausalLM", {**DECODER, "num_local_experts": 4}, counting),
    "qwen2-moe": ("Qwen2MoeForCausalLM", {**DECODER, **EXPERTS, "num_experts_per_tok": 2}, counting),
    "switch": ("SwitchTransformersForConditionalGeneration", {**T5, **SWITCH, "num_experts": 4}, counting),
    "vit": ("ViTForImageClassification", {**LAYERS, **LABELS, "image_size": 16, "patch_size": 8}, IMAGES),
    "swin": ("SwinForImageClassification", {**LABELS, **SWIN}, IMAGES),
    "convnext": ("ConvNextForImageClassification", {**STAGES, "num_stages": 2}, IMAGES),
    "resnet": ("ResNetForImageClassification", {**STAGES, "embedding_size": 8}, IMAGES),
    "wav2vec2": ("Wav2Vec2ForSequenceClassification", WAV2VEC, WAVES),
    "whisper": ("WhisperForConditionalGeneration", WHISPER, speech),
    "mamba": ("MambaForCausalLM", {**TOKENS, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}, counting),
}


class Task(L.LightningModule):
    def __init__(self, name: str, left_out: Collection[str] = ()) -> None:
        super().__init__()
        class_name, settings, make_data = ARCHITECTURES[name]
        kind = getattr(transformers, class_name)
        self.model, self.left_out = kind(kind.config_class(**settings)), left_out
        self.fields = make_data()

    def _rows(self, chosen: range) -> Any:
        return [{key: values[row] for key, values in self.fields.items()} for row in chosen]

    def train_dataloader(self) -> DataLoader[Fields]:
        return DataLoader(self._rows(range(ROWS - HELD_OUT)), batch_size=8, shuffle=True)

    def val_dataloader(self) -> DataLoader[Fields]:
        return DataLoader(self._rows(range(ROWS - HELD_OUT, ROWS)), batch_size=8)

    def training_step(self, batch: Fields, batch_idx: int) -> Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: Fields, batch_idx: int) -> None:
        self.log("val_loss", self.model(**batch).loss)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parameters = [parameter for name, parameter in self.named_parameters() if name not in self.left_out]
        return torch.optim.AdamW(parameters, lr=2e-3)


def train(name: str, callbacks: Sequence[L.Callback], left_out: Collection[str] = ()) -> Task:
    task = Task(name, left_out)
    L.Trainer(**with_checkpoints(callbacks), max_steps=BATCHES, num_sanity_val_steps=0).fit(task)
    return task
