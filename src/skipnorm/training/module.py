"""The LightningModule."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from skipnorm.model.block import Sublayer
from skipnorm.model.classifier import Classifier
from skipnorm.packing import Batch
from skipnorm.training.optim import build_optimizer, build_scheduler
from skipnorm.training.scores import Scores
from skipnorm.training.stored import Card


class TextClassifier(LightningModule):
    """Trains a Classifier with cross-entropy. `metrics` holds the scores of the latest validation and test."""

    def __init__(self, card: Card, model: Classifier) -> None:
        super().__init__()
        self.card, self.settings = card, card.settings
        self.model = model
        self.scores = Scores()
        self.metrics: dict[str, float] = {}

    def forward(self, batch: Batch) -> Tensor:
        return self.model(batch.tokens, batch.layout)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Dropout depends only on the place in the run, so a resumed run needs no saved random state.
        place = [
            self.settings.seed,
            self.global_step,
            batch_idx % self.trainer.accumulate_grad_batches,
            self.global_rank,
        ]
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        (torch.default_generator.manual_seed if self.device.type == "cpu" else torch.manual_seed)(seed)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        # Lightning averages over devices and accumulated batches. Undo that, so all examples weigh the same.
        parts = self.trainer.world_size * self.trainer.accumulate_grad_batches
        return F.cross_entropy(self(batch), batch.labels, reduction="sum") * (parts / batch.step_examples)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.scores.add(self(batch), batch.labels)

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self._publish("val")

    def on_test_epoch_end(self) -> None:
        self._publish("test")

    def _publish(self, split: str) -> None:
        scores = self.scores.compute(split)
        self.metrics |= scores
        self.log_dict(
            {name: float(value) for name, value in scores.items()}, logger=False
        )  # for callbacks that monitor

    def configure_model(self) -> None:
        if self.trainer.state.fn != "fit":
            return
        if self.settings.trainer.strategy == "fsdp":
            from torch.distributed.fsdp import fully_shard

            # Each branch is gathered only while it runs. Residuals stay with the root: they also act between blocks.
            branches = [module.branch for module in self.modules() if isinstance(module, Sublayer)]
            for module in (*branches, self.model):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])  # type: ignore[index]
        if self.settings.compile:
            for block in self.model.encoder.blocks:
                block.compile(dynamic=True)  # in place, which keeps the weights' names

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # Under fp16 a fused optimiser would leave the loss scale in the gradients while they are clipped.
        optimizer = build_optimizer(self.model, self.settings.optim, fused=self.trainer.precision != "16-mixed")
        scheduler = build_scheduler(optimizer, self.settings.optim.warmup_steps, self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        # Lightning's own clipping refuses fused optimisers under mixed precision.
        if self.settings.optim.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters(), self.settings.optim.clip)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["skipnorm"] = self.card.plain()
