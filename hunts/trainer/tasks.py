"""The tiny models that the `trainer` hunt trains, their data, and their loss as one process computes it."""

import random
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch.nn import functional

from distrepro.cases import NotOffered
from distrepro.hunting.example import Example

Row = dict[str, Any]
Batch = dict[str, Any]

IGNORED = -100
_TOKENS, _CLASSES, _WIDTH, _LONGEST = 64, 3, 8, 6
_BALANCING_WEIGHT = 0.5

_SMALL = {"vocab_size": _TOKENS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "use_cache": False}
_LAYER = {
    "hidden_size": _WIDTH,
    "intermediate_size": _WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_BERT = {**_LAYER, "initializer_range": 0.3, "max_position_embeddings": _LONGEST, "num_labels": _CLASSES}
_LLAMA = {**_BERT, "num_key_value_heads": 2}
_MIXTRAL = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": _BALANCING_WEIGHT}
_GPT2 = {"n_embd": _WIDTH, "n_layer": 1, "n_head": 2, "n_positions": _LONGEST, "initializer_range": 0.3}
_T5 = {"d_model": _WIDTH, "d_kv": 4, "d_ff": _WIDTH, "num_layers": 1, "num_heads": 2}
_BERT_DROPOUT = ("hidden_dropout_prob", "attention_probs_dropout_prob")

# By class: what it predicts, its configuration, and its settings for dropout.
LIBRARY_MODELS: dict[str, tuple[str, dict[str, Any], tuple[str, ...]]] = {
    "LlamaForCausalLM": ("next token", _LLAMA, ("attention_dropout",)),
    "GPT2LMHeadModel": ("next token", _GPT2, ("resid_pdrop", "embd_pdrop", "attn_pdrop")),
    "MixtralForCausalLM": ("next token", {**_LLAMA, **_MIXTRAL}, ("attention_dropout",)),
    "T5ForConditionalGeneration": ("translation", _T5, ("dropout_rate",)),
    "BertForTokenClassification": ("tags", _BERT, _BERT_DROPOUT),
    "BertForSequenceClassification": ("class", _BERT, _BERT_DROPOUT),
    "LlamaForSequenceClassification": ("class", _LLAMA, ("attention_dropout",)),
}


class Task:
    def __init__(self, example: Example) -> None:
        self._example, self.name = example, example["model"]
        self.is_plain, self.has_experts = self.name == "plain", self.name == "MixtralForCausalLM"
        self.target = "tags" if self.is_plain else LIBRARY_MODELS[self.name][0]
        # A loss of the Trainer's or the script's leaves out the balancing loss of experts.
        self.loss_source = "model" if self.has_experts else example["loss"]
        self.smoothing = 0.2 if self.loss_source == "label smoothing" else 0.0
        # Nothing says how a balancing loss weighs unequal batches.
        self.has_equal_rows = self.has_experts or not example["unequal_lengths"]
        self.labels = "masked prompt" if self.target == "class" or self.has_experts else example["labels"]
        self.dropout = 0.3 if example["resume"] and example["dropout"] else 0.0

    def weightings(self) -> list[str]:
        """The ways to weigh a step's batches that the docs allow."""
        if self.loss_source != "compute_loss_func" and self.is_plain and self._example["forward"] != "counts":
            return ["batches"]
        by_tokens = "tokens" if self._example["average_tokens_across_devices"] else "each rank's tokens"
        is_promised = self.loss_source == "compute_loss_func" or (
            self.loss_source == "model" and (self.is_plain or self.target == "next token")
        )
        return [by_tokens] if is_promised else [by_tokens, "batches"]

    def model(self) -> Any:
        torch.manual_seed(0)
        if self.is_plain:
            kinds = {"fixed": _Tagger, "counts": _CountingTagger, "declines": _DecliningTagger}
            model = kinds[self._example["forward"]](self.dropout, self._example["odd_parameter"])
            if self._example["has_config"]:
                model.config = types.SimpleNamespace()
            return model
        if not (kind := getattr(transformers, self.name, None)):
            raise NotOffered(f"this release has no {self.name}")
        _, settings, dropouts = LIBRARY_MODELS[self.name]
        return kind(kind.config_class(**_SMALL, **settings, **dict.fromkeys(dropouts, self.dropout)))

    def rows(self, count: int, is_for_training: bool) -> list[Row]:
        """A row's first token tells which it is."""
        rows = [self._row(index, random.Random(2 * index + is_for_training)) for index in range(count)]
        # A mean over no token is not a number, so only a mean over all of a step's tokens can take this.
        if (
            is_for_training
            and count > 2
            and self.labels == "one row masked"
            and self.weightings() == ["tokens"]
        ):
            rows[1]["labels"] = [IGNORED] * len(rows[1]["labels"])
        return rows

    def _row(self, index: int, generator: random.Random) -> Row:
        length = 4 if self.has_equal_rows else generator.randint(2, _LONGEST)
        tokens = [index + 1, *(generator.randrange(1, _TOKENS) for _ in range(length - 1))]
        row: Row = {"input_ids": tokens, "attention_mask": [1] * length}
        if self.target == "class":
            return {**row, "labels": generator.randrange(_CLASSES)}
        labels = [token % _CLASSES for token in tokens] if self.target == "tags" else tokens
        if self.target == "translation":
            labels = tokens[::-1]
            row["decoder_input_ids"] = [0, *labels[:-1]]
        return {**row, "labels": labels if self.labels == "all" else [IGNORED, *labels[1:]]}

    def count(self, batch: Batch) -> int:
        return int((self._targets(batch["labels"]) != IGNORED).sum())

    def outputs(self, model: Any, batch: Batch) -> Any:
        return model(**{name: value for name, value in batch.items() if name != "labels"})

    def mean_loss(self, model: Any, batch: Batch) -> Any:
        outputs = self.outputs(model, batch)
        loss = self.loss_function(outputs, batch["labels"])
        return loss + _BALANCING_WEIGHT * outputs["aux_loss"] if self.has_experts else loss

    def loss_function(self, outputs: Any, labels: Any, num_items_in_batch: Any = None) -> Any:
        logits = outputs["logits"][:, :-1] if self.target == "next token" else outputs["logits"]
        return _cross_entropy(logits, self._targets(labels), num_items_in_batch, self.smoothing)

    def _targets(self, labels: Any) -> Any:
        return labels[:, 1:] if self.target == "next token" else labels


def collate(rows: Sequence[Row], to_full_width: bool = False) -> Batch:
    width = _LONGEST if to_full_width else max(len(row["input_ids"]) for row in rows)

    def padded(name: str, value: Any) -> Any:
        filler = IGNORED if name == "labels" else 0
        return value + [filler] * (width - len(value)) if isinstance(value, list) else value

    return {name: torch.tensor([padded(name, row[name]) for row in rows]) for name in rows[0]}


def indices_in(batch: Batch) -> list[int]:
    return list((batch["input_ids"][:, 0] - 1).tolist())


def as_dataset(rows: list[Row], kind: str) -> Any:
    return rows if kind == "map" else {"stream": _Stream, "sized stream": _SizedStream}[kind](rows)


def _cross_entropy(logits: Any, targets: Any, count: Any, smoothing: float = 0.0) -> Any:
    logits, targets = logits.flatten(0, -2), targets.flatten()
    total = functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    return total / ((targets != IGNORED).sum() if count is None else count)


class _Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)


class _SizedStream(_Stream):
    def __len__(self) -> int:
        return len(self.rows)


class _Tagger(torch.nn.Module):
    """Its `forward` takes no further keywords, so its loss is a batch's mean."""

    def __init__(self, dropout: float, odd_parameter: str | None) -> None:
        super().__init__()
        self.embedding, self.norm = torch.nn.Embedding(_TOKENS, _WIDTH), torch.nn.LayerNorm(_WIDTH)
        self.dropout, self.head = torch.nn.Dropout(dropout), torch.nn.Linear(_WIDTH, _CLASSES)
        self.embedding.requires_grad_(odd_parameter != "frozen")
        if odd_parameter == "unused":
            self.spare = torch.nn.Linear(2, 2)

    def forward(self, input_ids: Any, attention_mask: Any, labels: Any = None) -> Any:
        return self.outputs(input_ids, labels, None)

    def outputs(self, input_ids: Any, labels: Any, count: Any) -> dict[str, Any]:
        logits = self.head(self.dropout(self.norm(self.embedding(input_ids))))
        loss = {} if labels is None else {"loss": _cross_entropy(logits, labels, count)}
        return {**loss, "logits": logits}


class _CountingTagger(_Tagger):
    def forward(self, input_ids: Any, attention_mask: Any, labels: Any = None, **keywords: Any) -> Any:
        return self.outputs(input_ids, labels, keywords.get("num_items_in_batch"))


class _DecliningTagger(_CountingTagger):
    accepts_loss_kwargs = False
