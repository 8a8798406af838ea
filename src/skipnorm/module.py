"""The LightningModule."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from skipnorm.compose import settings_for
from skipnorm.config import Settings
from skipnorm.data.batches import Batch
from skipnorm.datamodule import TextDataModule
from skipnorm.errors import UserError
from skipnorm.inference.stored import Metadata, open_run
from skipnorm.model.building import check_encoder
from skipnorm.tasks import build_task
from skipnorm.tasks.scores import Scores
from skipnorm.tasks.task import Network
from skipnorm.training.acceleration import compile_blocks, graphed, keep_freed_memory, shard
from skipnorm.training.optimizers import build_optimizer, clip_norm
from skipnorm.training.schedulers import build_scheduler


class TextModule(LightningModule):
    """Trains an encoder on a task: `TextModule(placement="postnorm", norm="rms", depth=12, lr=3e-3)`.

    Each choice is a name from conf/, a class, or a dict with a `_target_`. `options` are `seed`, `compile`, and the
    keys under `model` and `optim`. The network is built when the data's vocabulary is known.
    """

    model: Network
    metadata: Metadata | None = None  # set together with the model
    _graphed: Any = None
    logs_curves = True  # in the recipe the Curves callback takes this over, to log by optimiser step

    def __init__(
        self,
        task: Any = "classify",
        placement: Any = None,
        norm: Any = None,
        residual: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        *,
        settings: Settings | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        choices = {"task": task, "model": placement, "norm": norm, "residual": residual}
        choices |= {"optimizer": optimizer, "scheduler": scheduler}
        self.settings = settings or settings_for(choices, options, ["model", "optim"])
        self.task = build_task(self.settings)
        check_encoder(self.settings, self.task.causal)
        self.metrics: dict[str, Any] = {}  # of the latest validation and test
        config = self.settings.plain()
        chosen = {name: config[name] for name in ("task", "norm", "residual", "optimizer", "scheduler", "seed")}
        self.save_hyperparameters(chosen | config["model"] | config["optim"], logger=settings is None)

    def build(self, data: TextDataModule) -> None:
        """Make the network for this data; or, if there is one, make sure that the data fits it."""
        if not isinstance(data, TextDataModule) or type(data.task) is not type(self.task):
            raise UserError(f"Give the Trainer a TextDataModule with task={self.settings.choices.task!r}.")
        if self.metadata:
            self.metadata.require_fitting(data.settings, data.corpus)
            return
        self.settings = self.settings.model_copy(update={"data": data.settings.data})
        self.metadata = Metadata.of(self.settings, data.corpus)
        self.model = self.metadata.build()
        self.task.prepare(self.model, data.corpus)

    def configure_model(self) -> None:
        if not self.metadata or self.trainer.datamodule:  # type: ignore[attr-defined]
            self.build(self.trainer.datamodule)  # type: ignore[attr-defined]
        keep_freed_memory()
        if self.trainer.state.fn == "fit" and self.device_mesh is not None:
            shard(self.model, self.device_mesh["data_parallel"])
        if self.trainer.state.fn == "fit" and self.settings.compile:
            self._compile()

    def _compile(self) -> None:
        trainer, data = self.trainer, self.settings.data
        # A graph's gradients live in its own memory, where a second batch or another rank's hook would not find them.
        alone = trainer.world_size == trainer.accumulate_grad_batches == 1 and self.device_mesh is None
        if self.task.fixed_shape and trainer.strategy.root_device.type == "cuda" and alone:
            self._graphed = graphed(self.model, (data.batch_size, data.max_length))
        else:
            compile_blocks(self.model)

    def forward(self, batch: Batch) -> Tensor:
        if self._graphed:
            return self._graphed(self.model, batch.tokens, batch.layout)
        return self.model(batch.tokens, batch.layout)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Dropout depends only on the place in the run, so a resumed run needs no saved random state.
        part = batch_idx % self.trainer.accumulate_grad_batches
        place = np.random.SeedSequence([self.settings.seed, self.global_step, part, self.global_rank])
        backend = torch.default_generator if self.device.type == "cpu" else torch.get_device_module(self.device)
        backend.manual_seed(int(place.generate_state(1)[0]))
        if self.device.type == "mps":
            torch.mps.empty_cache()  # it keeps buffers for every shape that it has seen, and each batch has a new one

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        # Lightning averages over devices and accumulated batches. Undo that, so all targets weigh the same.
        parts = self.trainer.world_size * self.trainer.accumulate_grad_batches
        loss = self.task.loss(self(batch), batch.targets) * (parts / max(1, batch.step_targets))
        if self.logs_curves:
            self.log("train/loss", loss, prog_bar=True, sync_dist=True, batch_size=1)
            self.log("train/lr", self.learning_rate, batch_size=1)
        return loss

    @property
    def learning_rate(self) -> float:
        """The blocks' present rate, which is also the head's."""
        groups = self.trainer.optimizers[0].param_groups
        return next(float(group["lr"]) for group in groups if any(p is self.model.head.weight for p in group["params"]))

    def on_validation_epoch_start(self) -> None:
        assert self.metadata is not None
        self._scores = Scores(self.task, self.metadata.tokenizer)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._scores.add(self(batch), batch)

    def on_validation_epoch_end(self) -> None:
        self._publish("val")
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, ReduceLROnPlateau) and not self.trainer.sanity_checking:
                config.scheduler.step(self.metrics["val/loss"])

    on_test_epoch_start, test_step = on_validation_epoch_start, validation_step

    def on_test_epoch_end(self) -> None:
        self._publish("test")

    def _publish(self, split: str) -> None:
        scores = self._scores.compute(split, across_devices=self.trainer.world_size > 1)
        self.metrics |= scores
        known = {name: float(value) for name, value in scores.items() if value is not None}
        self.log_dict(
            known, logger=None if self.logs_curves else False, sync_dist=True, reduce_fx="max"
        )  # equal on all ranks already

    def configure_optimizers(self) -> OptimizerLRScheduler:
        # Under fp16 a fused optimiser would leave the loss scale in the gradients while they are clipped.
        optimizer = build_optimizer(self.model, self.settings, fused=self.trainer.precision != "16-mixed")
        scheduler = build_scheduler(optimizer, self.settings, steps=self.trainer.estimated_stepping_batches)
        config = {"scheduler": scheduler, "interval": "step"}
        if isinstance(scheduler, ReduceLROnPlateau):  # it steps at each validation, so Lightning never should
            config |= {"monitor": "val/loss", "frequency": sys.maxsize}
        return {"optimizer": optimizer, "lr_scheduler": config}  # type: ignore[return-value]

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning's own clipping refuses fused optimisers under mixed precision.
        if limit := self.settings.optim.clip if gradient_clip_val is None else gradient_clip_val:
            clip = torch.nn.utils.clip_grad_value_ if gradient_clip_algorithm == "value" else clip_norm
            clip([parameter for group in optimizer.param_groups for parameter in group["params"]], limit)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        assert self.metadata is not None
        checkpoint["skipnorm"] = replace(self.metadata, precision=self.trainer.precision).plain()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.trainer.state.fn == "fit" and "loops" in checkpoint:
            position = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]
            self.trainer.datamodule.resume_at(position)  # type: ignore[attr-defined]

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = "cpu", trust: bool = False, **options: Any
    ) -> Self:
        """From any run's checkpoint, or a run folder's best. `options` change keys under `model` and `optim`.

        Unlike Lightning's loader, it runs no code that the checkpoint names from outside skipnorm, unless `trust`.
        """
        stored = open_run(checkpoint_path, trust, training=True)
        options.pop("weights_only", None), options.pop("strict", None)  # Lightning's arguments; both always hold
        optim = stored.metadata.settings.optim.model_dump()
        changes = {f"{'optim' if key in optim else 'model'}.{key}": value for key, value in options.items()}
        module = cls(settings=stored.metadata.settings.changed(changes))
        module.metadata = replace(stored.metadata, settings=module.settings)
        module.model = replace(stored, metadata=module.metadata).network()
        return module.to(map_location or "cpu")
