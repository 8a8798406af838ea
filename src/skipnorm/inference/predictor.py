"""Use a trained model. This needs neither Lightning nor the training data."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skipnorm import devices
from skipnorm.data.batches import Batch, evaluation_batch
from skipnorm.data.tokenizer import encode, in_chunks
from skipnorm.inference.stored import open_run
from skipnorm.tasks import build_task


class Predictor:
    """Runs a checkpoint, or the best checkpoint of a run folder, on texts. Its task decides what a prediction holds.

    `trust` lets the checkpoint import schemes from outside skipnorm.
    """

    def __init__(self, run: str | Path, accelerator: str = "auto", trust: bool = False) -> None:
        stored = open_run(run, trust)
        self.metadata, self.trust, settings = stored.metadata, trust, stored.metadata.settings
        self.task = build_task(settings)
        self.device = torch.device(devices.accelerator(accelerator))
        self.model = stored.network().to(self.device).eval()
        self.batch_size = evaluation_batch(settings, self.device)
        trained_in = self.metadata.precision or settings.trainer.precision
        pays = devices.precision(settings.changed({"trainer.precision": "auto"}), self.device.type) == "bf16-mixed"
        self.bf16 = pays and not trained_in.startswith(("32", "64"))

    def predict(self, texts: str | Iterable[str]) -> list[Any]:
        return list(self.stream([texts] if isinstance(texts, str) else texts))

    def stream(self, texts: Iterable[str], read_ahead: int = 512) -> Iterator[Any]:
        """Predictions in the order of the texts, holding no more than `read_ahead` of them."""
        for chunk in in_chunks(map(_as_text, texts), read_ahead):
            yield from self.task.predict(encode(self.metadata.tokenizer, chunk), self)

    @torch.inference_mode()
    def outputs(self, batch: Batch) -> Tensor:
        batch = batch.to(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            return self.model(batch.tokens, batch.layout).float()


def _as_text(cell: Any) -> str:
    """A column from pandas has None, NaN or NA for an empty text, and numbers where it could read them."""
    missing = cell is None or type(cell).__name__ == "NAType" or (isinstance(cell, float) and math.isnan(cell))
    return "" if missing else str(cell)
