"""The metrics of one split."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_auroc, multiclass_f1_score


class Scores:
    """Collects logits, and scores them all at once. Devices may hold any number of examples, even none."""

    def __init__(self) -> None:
        self.batches: list[tuple[Tensor, Tensor]] = []

    def add(self, logits: Tensor, labels: Tensor) -> None:
        self.batches.append((logits.detach().float(), labels))

    def compute(self, split: str) -> dict[str, float]:
        """Every device must call this. It empties the collection."""
        everyone = [[torch.cat(column).cpu() for column in zip(*self.batches, strict=True)]]
        self.batches = []
        if dist.is_initialized():
            mine, everyone = everyone[0], everyone * dist.get_world_size()
            dist.all_gather_object(everyone, mine)
        logits, labels = (torch.cat(column) for column in zip(*everyone, strict=True))
        classes = logits.shape[1]
        scores = {
            "loss": F.cross_entropy(logits.double(), labels).item(),
            "acc": multiclass_accuracy(logits, labels, classes, average="micro").item(),
            "f1": multiclass_f1_score(logits, labels, classes, average="macro").item(),
            # A class with no example here has no AUROC, so the classes are weighted by their examples.
            "auroc": multiclass_auroc(logits.double().softmax(1), labels, classes, average="weighted").item(),
            "correct": int((logits.argmax(1) == labels).sum()),
            "examples": len(labels),
        }
        return {f"{split}/{name}": value for name, value in scores.items()}
