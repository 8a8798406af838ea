"""The LightningDataModule."""

from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from tokenizers import Tokenizer

from skipnorm.compose import settings_for
from skipnorm.config import Settings
from skipnorm.data.batches import EvaluationBatches, Examples, TrainingBatches, evaluation_batch
from skipnorm.data.corpus import Corpus
from skipnorm.tasks import build_task


class TextDataModule(LightningDataModule):
    """Packed batches for a task: `TextDataModule("custom", path="tickets.csv", batch_size=16)`.

    `source` and `task` are choices from conf/, and `options` are `seed` and the keys under `data`. `batch_size` counts
    all devices together. There is no DataLoader: a batch is a few slices of an array, which workers would slow down.
    """

    def __init__(
        self, source: Any = None, task: Any = "classify", *, settings: Settings | None = None, **options: Any
    ) -> None:
        super().__init__()
        self.settings = settings or settings_for({"data": source, "task": task}, options, ["data"])
        self.task = build_task(self.settings)
        self.task.check(self.settings)
        self.stored_tokenizer: Tokenizer | None = None  # a trained model's, to be used in place of learning one
        self.training_batches: TrainingBatches | None = None
        self._position: dict[str, int] | None = None

    @cached_property
    def corpus(self) -> Corpus:
        return self.task.corpus(self.settings.data, self.stored_tokenizer)

    def setup(self, stage: str) -> None:
        trained = getattr(self.trainer and self.trainer.lightning_module, "metadata", None)
        if trained and trained.tokenizer is not self.stored_tokenizer:
            self.stored_tokenizer = trained.tokenizer
            if "corpus" in vars(self) and self.corpus.tokenizer.to_str() != trained.tokenizer.to_str():
                del self.corpus

    def examples(self, split: str) -> Examples:
        examples = self.task.examples(getattr(self.corpus, split), self.corpus.tokenizer, training=split == "train")
        limit = getattr(self.settings.trainer, f"limit_{split}_batches")
        return examples.limited(limit, self.settings.data.batch_size)

    @property
    def place(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def train_dataloader(self) -> TrainingBatches:
        accumulation = self.trainer.accumulate_grad_batches if self.trainer else 1
        options = self.settings.data.batch_size, accumulation, self.settings.seed
        self.training_batches = TrainingBatches(self.examples("train"), *options, *self.place)
        if self._position:
            self.training_batches.load_state_dict(self._position)
        return self.training_batches

    def resume_at(self, position: dict[str, int]) -> None:
        """Lightning restores a loader's place only if nothing, such as a schedule, has asked for its length before."""
        self._position = position
        if self.training_batches:
            self.training_batches.load_state_dict(position)

    def teardown(self, stage: str) -> None:
        self._position = None

    def val_dataloader(self) -> EvaluationBatches:
        return self._evaluation_batches("val")

    def test_dataloader(self) -> EvaluationBatches:
        return self._evaluation_batches("test")

    def _evaluation_batches(self, split: str) -> EvaluationBatches:
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        size = evaluation_batch(self.settings, device) * self.place[1]
        return EvaluationBatches(self.examples(split), size, *self.place)
