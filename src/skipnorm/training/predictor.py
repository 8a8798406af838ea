"""Use a trained model. This needs neither Lightning nor the training data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from skipnorm.data.batches import EVALUATION_BATCH
from skipnorm.data.tokenizer import encode, in_chunks, truncate
from skipnorm.packing import Layout, pack
from skipnorm.training import hardware
from skipnorm.training.stored import load_model


@dataclass(frozen=True)
class Prediction:
    label: str
    probabilities: dict[str, float]


class Predictor:
    """Labels texts with a checkpoint, or with the best checkpoint of a run folder.

    `trust` lets the checkpoint import schemes from outside skipnorm.
    """

    def __init__(self, run: str | Path, accelerator: str = "auto", trust: bool = False) -> None:
        self.card, model = load_model(run, trust)
        self.device = torch.device(hardware.accelerator(accelerator))
        self.model = model.to(self.device).eval()
        trained_in_full = self.card.settings.trainer.precision.startswith(("32", "64"))
        self.bf16 = not trained_in_full and hardware.precision("auto", self.device.type) == "bf16-mixed"

    def predict(self, texts: str | Iterable[str]) -> list[Prediction]:
        return list(self.stream([texts] if isinstance(texts, str) else texts))

    def stream(self, texts: Iterable[str], read_ahead: int = 8 * EVALUATION_BATCH) -> Iterator[Prediction]:
        """Predictions in the order of the texts, holding no more than `read_ahead` of them."""
        labels, max_length = self.card.labels, self.card.settings.data.max_length
        for chunk in in_chunks(texts, read_ahead):
            sequences = [truncate(tokens, max_length) for tokens in encode(self.card.tokenizer, chunk)]
            for start in range(0, len(sequences), EVALUATION_BATCH):
                logits = self.logits(*pack(sequences[start : start + EVALUATION_BATCH]))
                for best, shares in zip(logits.argmax(1).tolist(), logits.softmax(1).tolist(), strict=True):
                    yield Prediction(labels[best], dict(zip(labels, shares, strict=True)))

    @torch.inference_mode()
    def logits(self, tokens: Tensor, layout: Layout) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            return self.model(tokens.to(self.device), layout.to(self.device)).float()
