"""What a task provides. The defaults are those of a task with a target on each token, scored by cross-entropy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch.nn.functional as F
from scipy.special import bdtrc, ndtri
from tokenizers import Tokenizer
from torch import Tensor, nn

from skipnorm.config import DataSettings, Settings
from skipnorm.data.batches import NO_TARGET, Batch, Examples
from skipnorm.data.corpus import Corpus, Split, load_corpus, read_split
from skipnorm.errors import UserError
from skipnorm.model.building import build_embedding, build_encoder
from skipnorm.model.encoder import Encoder
from skipnorm.packing import Layout
from skipnorm.runs import Monitor

ACCURACY = Monitor("val/acc", "max", "accuracy", percent=True)
LUCK = 0.01  # how often guessing may pass for learning


class Guess(NamedTuple):
    """The monitored score of the best model that ignores its input."""

    score: float
    by_luck: float  # what it can reach through the sampling error of the validation set


class Network(nn.Module):
    """Embeddings, an encoder and a linear head: from packed token ids to logits, tokens × outputs."""

    def __init__(self, embedding: nn.Module, make_encoder: Callable[[], Encoder], width: int, outputs: int) -> None:
        super().__init__()
        head = nn.Linear(width, outputs)  # drawn before the encoder, whose schemes use different amounts of randomness
        self.embedding = embedding
        self.encoder = make_encoder()
        self.head = head

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens, layout), layout))


class Task(ABC):
    """All that differs between objectives. A task's defaults are in its file in conf/task/."""

    monitor: ClassVar[Monitor] = Monitor()
    causal: ClassVar[bool] = False  # whether a token sees only those before it
    fixed_shape: ClassVar[bool] = False  # whether nearly all training batches have one shape, as CUDA graphs need
    labelled: ClassVar[bool] = False  # whether the texts need labels
    collected: ClassVar[tuple[str, ...]] = ()  # the measures that are joined over batches; all others are summed

    def check(self, settings: Settings) -> None:
        """Refuse settings that make no sense for this task. It is called before any data loads."""
        if settings.model.linear_share:
            raise UserError("model.linear_share belongs to task=classify. Set it to 0.")
        if settings.data.source == "none":
            raise UserError(f"task={settings.choices.task} needs texts. Choose other data than data=none.")

    def corpus(self, data: DataSettings, tokenizer: Tokenizer | None) -> Corpus:
        """The three splits. `tokenizer` is that of a stored run, if the job goes on from one."""
        return load_corpus(data, self.labelled, tokenizer)

    def split(self, data: DataSettings, name: str, tokenizer: Tokenizer, labels: list[str] | None) -> Split:
        """One split, for `eval`. With the model's `labels`, the data is not what it was trained on."""
        return read_split(data, name, self.labelled, tokenizer, labels)

    @abstractmethod
    def examples(self, split: Split, tokenizer: Tokenizer, training: bool) -> Examples:
        """How a split's texts become inputs and targets."""

    def network(self, settings: Settings, vocabulary: int, labels: list[str]) -> Network:
        return Network(*self.body(settings, vocabulary), outputs=vocabulary)

    def body(self, settings: Settings, vocabulary: int) -> tuple[nn.Module, Callable[[], Encoder], int]:
        """What a Network takes before its head."""
        make_encoder = partial(build_encoder, settings, causal=self.causal)
        return build_embedding(settings, vocabulary), make_encoder, settings.model.width

    def prepare(self, network: Network, corpus: Corpus) -> None:  # noqa: B027
        """Fit whatever the optimiser does not, before training."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Summed over the targets, so that each weighs the same however a step is shared out."""
        return F.cross_entropy(outputs, targets, reduction="sum", ignore_index=NO_TARGET)

    def measure(self, outputs: Tensor, batch: Batch, tokenizer: Tokenizer) -> dict[str, Tensor]:
        """One batch's sums and counts."""
        return {"loss": self.loss(outputs, batch.targets), "targets": (batch.targets != NO_TARGET).sum()}

    def summarise(self, totals: dict[str, Tensor]) -> dict[str, Any]:
        """A split's metrics, from what `measure` gave on all batches and devices."""
        return {"loss": (totals["loss"] / totals["targets"]).item(), "targets": int(totals["targets"])}

    def guess(self, batches: Iterable[Batch]) -> Guess:
        """Always the commonest target, for accuracy; the targets' frequencies, for the loss."""
        targets = np.concatenate([batch.targets.numpy() for batch in batches])
        counts = np.unique(targets[targets != NO_TARGET], return_counts=True)[1]
        total, shares = counts.sum(), counts / counts.sum()
        if self.monitor == ACCURACY:
            lucky = np.flatnonzero(bdtrc(np.arange(total + 1), total, shares.max()) <= LUCK)[0]
            return Guess(float(shares.max()), float(lucky / total))
        entropy = -shares @ np.log(shares)
        error = np.sqrt(shares @ (np.log(shares) + entropy) ** 2 / total)
        return Guess(float(entropy), float(entropy + ndtri(LUCK) * error))

    def describe_data(self, corpus: Corpus) -> str:
        return f"{len(corpus.train):,} train, {len(corpus.val):,} val and {len(corpus.test):,} test rows"

    def describe(self, scores: dict[str, Any]) -> str:
        """A split's metrics, in one line."""
        shown = (f"{name.replace('_', ' ')} {value:.4f}" for name, value in scores.items() if isinstance(value, float))
        return f"{', '.join(shown)}, on {scores['targets']:,} targets"

    def predict(self, texts: list[np.ndarray], predictor: Any) -> Iterable[Any]:
        """One dataclass for each tokenised text. `predictor.outputs(batch)` runs the network."""
        name = predictor.metadata.settings.choices.task
        raise UserError(f"task={name} makes no predictions for texts. Score it with eval.")
