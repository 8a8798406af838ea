"""Optimisers, schedules and clipping, judged by what happens to the weights."""

import math

import pytest
import torch

from skipnorm.training.optimizers import build_optimizer, clip_norm
from tests.helpers import scalars, train, untrained, weights

SGD = ["optimizer=sgd", "optimizer.momentum=0", "optim.lr=1", "optim.embedding_lr=1", "optim.weight_decay=0"]


def first_update(tmp_path, *options):
    """With plain SGD at rate 1, it is the gradient as clipped."""
    after = weights(train(tmp_path, *SGD, "optim.warmup_steps=0", "trainer.max_steps=1", *options)[1].last)
    return torch.cat([(after[name] - start).flatten() for name, start in untrained()[0].state_dict().items()])


@pytest.mark.parametrize("key", ["optim.clip", "+trainer.gradient_clip_val"])
def test_clipping_clips(tmp_path, key):
    free, clipped = (first_update(tmp_path / str(limit), f"{key}={limit}") for limit in (0, 0.05))
    assert free.norm() > 0.5
    torch.testing.assert_close(clipped, free * 0.05 / free.norm(), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("residual", ["denseformer", "highway"])
def test_only_a_residuals_own_weights_follow_its_rate(tmp_path, residual):
    step = [*SGD, f"residual={residual}", "optim.warmup_steps=0", "trainer.max_steps=1"]
    plain, slowed = (
        weights(train(tmp_path / str(scale), *step, f"optim.residual_lr_scale={scale}")[1].last) for scale in (1, 0.25)
    )
    starts = untrained(f"residual={residual}")[0].state_dict()
    own = [name for name in starts if ".residual." in name]
    assert max((plain[name] - starts[name]).abs().max() for name in own) > 1e-4
    for name, start in starts.items():
        expected = (plain[name] - start) * (0.25 if name in own else 1)
        torch.testing.assert_close(slowed[name] - start, expected, atol=1e-6, rtol=0)


def test_clipping_by_value(tmp_path):
    update = first_update(tmp_path, "trainer.gradient_clip_val=0.01", "+trainer.gradient_clip_algorithm=value")
    assert update.abs().max() == pytest.approx(0.01, rel=1e-3) and update.norm() > 0.05


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ("scheduler=linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("scheduler=cosine", [0.5, 1, 1, (2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4]),
        ("scheduler=constant", [0.5, 1, 1, 1, 1, 1]),
        ("scheduler=trapezoid", [0.5, 1, 1, 1, 1, 0.5]),
        ("optimizer=muon", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("scheduler._target_=torch.optim.lr_scheduler.StepLR +scheduler.step_size=3", [1, 1, 1, 0.1, 0.1, 0.1]),
        (
            "scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingLR",
            [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)],
        ),
    ],
)
def test_the_logged_rate_is_the_blocks_rate_in_each_step(tmp_path, options, factors):
    _, folder = train(tmp_path, "trainer.max_steps=6", "trainer.log_every_n_steps=1", *options.split())
    assert [rate for _, rate in scalars(folder)["train/lr"]] == pytest.approx([1e-3 * factor for factor in factors])


def test_muon_is_torchs_muon_on_the_blocks_matrices_and_adamw_on_the_rest():
    module, data = untrained("optimizer=muon", "optim.weight_decay=0", "optim.embedding_lr=0.001", "model.dropout=0")
    twin = untrained("model.dropout=0")[0]
    inside = {name: ".branch." in name and weight.dim() == 2 for name, weight in twin.named_parameters()}
    matrices, rest = ([w for name, w in twin.named_parameters() if inside[name] == wanted] for wanted in (True, False))
    theirs = [
        torch.optim.Muon(matrices, 1e-3, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 1e-3, weight_decay=0),
    ]
    ours = build_optimizer(module.model, module.settings, fused=False)
    for batch in data.train_dataloader():
        for model, optimizers in ((module, [ours]), (twin, theirs)):
            model.zero_grad()
            model.task.loss(model(batch), batch.targets).backward()
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("limit", [0.5, 1e4])
def test_clipping_is_torchs(limit):
    ours, theirs = ([torch.nn.Parameter(torch.zeros(size)) for size in (3, 2**20 + 1, 2)] for _ in range(2))
    for one, other in zip(ours[:2], theirs, strict=False):  # the last has no gradient
        one.grad = torch.randn_like(one)
        other.grad = one.grad.clone()
    clip_norm(ours, limit)
    torch.nn.utils.clip_grad_norm_(theirs, limit)
    torch.testing.assert_close([one.grad for one in ours], [other.grad for other in theirs], atol=0, rtol=1e-4)
