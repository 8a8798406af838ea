"""The LightningDataModule."""

from functools import cached_property

from lightning.pytorch import LightningDataModule

from skipnorm.data.batches import EVALUATION_BATCH, EvaluationBatches, Share, TrainingBatches
from skipnorm.data.corpus import Corpus


class TextDataModule(LightningDataModule):
    """Packed batches from a tokenised corpus. `batch_size` counts the examples on all devices together.

    There is no DataLoader: a batch is a few slices of a memory map, which workers would only slow down.
    """

    def __init__(self, corpus: Corpus, batch_size: int, accumulation: int = 1, seed: int = 0) -> None:
        super().__init__()
        self.corpus, self.batch_size, self.accumulation, self.seed = corpus, batch_size, accumulation, seed

    @property
    def share(self) -> Share:
        return Share(self.trainer.global_rank, self.trainer.world_size) if self.trainer else Share()

    @cached_property
    def training_batches(self) -> TrainingBatches:
        return TrainingBatches(self.corpus.train, self.batch_size, self.accumulation, self.seed, self.share)

    def train_dataloader(self) -> TrainingBatches:
        return self.training_batches

    def val_dataloader(self) -> EvaluationBatches:
        return EvaluationBatches(self.corpus.val, EVALUATION_BATCH * self.share.world_size, self.share)

    def test_dataloader(self) -> EvaluationBatches:
        return EvaluationBatches(self.corpus.test, EVALUATION_BATCH * self.share.world_size, self.share)
