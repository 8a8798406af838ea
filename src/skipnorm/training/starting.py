"""Where a job starts: from its last checkpoint, from another run's weights, or from nothing."""

from dataclasses import dataclass
from typing import Any, Self

from lightning.pytorch import Trainer
from tokenizers import Tokenizer

from skipnorm import devices
from skipnorm.config import Settings
from skipnorm.data.batches import TrainingBatches
from skipnorm.datamodule import TextDataModule
from skipnorm.errors import say
from skipnorm.inference.stored import StoredRun, open_run
from skipnorm.runs import RunFolder


@dataclass(frozen=True)
class Start:
    """What was stored has been checked for foreign code by now, and none of it is built here."""

    last: StoredRun | None = None
    donor: StoredRun | None = None  # the run that `init_from` names

    @classmethod
    def of(cls, settings: Settings, folder: RunFolder) -> Self:
        if folder.last.exists():
            return cls(last=open_run(folder.last, trust=True))
        return cls(donor=open_run(settings.init_from, trust=True) if settings.init_from else None)

    @property
    def tokenizer(self) -> Tokenizer | None:
        return stored.metadata.tokenizer if (stored := self.last or self.donor) else None

    @property
    def step(self) -> int:
        return self.last.step if self.last else 0

    def hand_over(self, module: Any) -> list[str]:
        """Give the module the donor's weights, and say which. Its head fits only the same task and targets."""
        if self.donor is None:
            return []
        ours, theirs = module.metadata, self.donor.metadata
        same_head = (ours.settings.task["_target_"], ours.labels) == (theirs.settings.task["_target_"], theirs.labels)
        for part in ("embedding", "encoder", "head")[: 2 + same_head]:
            weights = {
                name.partition(".")[2]: w for name, w in self.donor.weights.items() if name.startswith(f"{part}.")
            }
            getattr(module.model, part).load_state_dict(weights)
        return [f"weights from {self.donor.path}" + ("" if same_head else ", with a new head")]


def require_room(data: TextDataModule, trainer: Trainer) -> None:
    settings = data.settings
    tokens = len(next(iter(TrainingBatches(data.examples("train"), settings.data.batch_size))).tokens)
    device_type, vocabulary = trainer.strategy.root_device.type, data.corpus.tokenizer.get_vocab_size()
    devices.require_memory(settings, device_type, vocabulary, tokens, trainer.world_size)


def announce(data: TextDataModule, trainer: Trainer, notes: list[str]) -> None:
    """At most three lines: what was read, anything notable, and where the job runs."""
    if not trainer.is_global_zero:
        return
    corpus, machine = data.corpus, devices.describe(trainer.strategy.root_device.type)
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in corpus.left_out.items())
    say("data", f"{data.task.describe_data(corpus)}; left out: {left_out or 'none'}")
    say("note", *corpus.notes, *notes)
    threads = f", threads: {machine['threads']}" if machine["accelerator"] == "cpu" else ""
    say(
        "device", f"{trainer.world_size} x {machine['accelerator']} ({machine['device']}{threads}), {trainer.precision}"
    )
