"""The callback in LightningModules that know nothing of skipnorm."""

import math

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from skipnorm import GradientNorms
from tests.diagnostics.hosts import Host, TwoOptimizers, fit

pytestmark = pytest.mark.filterwarnings("ignore")


def logged(host, batch, steps=1, callback=None, **options):
    return fit(host, [batch] * steps, callback or GradientNorms(), **options).points


def autograd_norm(host, batch, *modules):
    gradients = torch.autograd.grad(host.training_step(batch), [p for module in modules for p in module.parameters()])
    return pytest.approx(torch.cat([g.to_dense().double().flatten() for g in gradients]).norm().item(), rel=1e-4, abs=0)


def assert_parts_add_up(norms):
    parts = [norm for tag, norm in norms.items() if tag.startswith("grad_norm/") and tag != "grad_norm/total"]
    assert math.hypot(*parts) == pytest.approx(norms["grad_norm/total"], rel=1e-6, abs=0)


def test_torchs_transformer_encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    net = nn.Sequential(nn.Embedding(500, 8), nn.TransformerEncoder(layer, 3), nn.Linear(8, 2))
    host, batch, block = Host(net), torch.randint(500, (4, 5)), net[1].layers[1]
    norms = logged(host, batch, gradient_clip_val=1e-3)[0]
    assert [tag for tag in norms if tag.startswith("grad_norm/")] == [
        f"grad_norm/{name}" for name in ("embedding", "block_000", "block_001", "block_002", "head", "total")
    ]
    assert norms["grad_norm/block_001"] == autograd_norm(host, batch, block)
    assert norms["grad_norm_attention/block_001"] == autograd_norm(host, batch, block.self_attn)
    assert norms["grad_norm_feed_forward/block_001"] == autograd_norm(host, batch, block.linear1, block.linear2)
    assert norms["grad_norm_norm/block_001"] == autograd_norm(host, batch, block.norm1, block.norm2)
    assert norms["grad_norm/embedding"] == autograd_norm(host, batch, net[0])
    assert norms["grad_norm/head"] == autograd_norm(host, batch, net[2])
    assert_parts_add_up(norms)


def test_a_convolutional_net():
    stages = [nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(3)]
    net = nn.Sequential(nn.Conv2d(1, 4, 1), *stages, nn.Flatten(), nn.Linear(16, 2))
    host, batch = Host(net), torch.randn(2, 1, 8, 8)
    norms = logged(host, batch)[0]
    assert [norms[f"grad_norm/block_00{index}"] for index in range(3)] == [
        autograd_norm(host, batch, s) for s in stages
    ]
    assert norms["grad_norm/embedding"] == autograd_norm(host, batch, net[0])
    assert_parts_add_up(norms)


def test_bert_with_tied_weights():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {
        "vocab_size": 50,
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    net = BertForMaskedLM(BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
    host, batch = Host(net, lambda net, batch: net(batch).logits), torch.randint(50, (2, 6))
    norms = logged(host, batch)[0]
    assert norms["grad_norm/block_001"] == autograd_norm(host, batch, net.bert.encoder.layer[1])
    assert norms["grad_norm/embedding"] == autograd_norm(host, batch, net.bert.embeddings)
    assert norms["grad_norm/total"] == autograd_norm(host, batch, net)
    assert_parts_add_up(norms)


def test_sparse_frozen_and_unused_parameters():
    net = nn.Sequential(
        nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4), nn.Linear(4, 4)
    )
    host, batch = Host(net, lambda net, batch: net[:3](batch)), torch.tensor([1, 1, 2])
    norms = logged(host, batch)[0]
    assert norms["grad_norm/embedding"] == autograd_norm(host, batch, net[0])
    assert [tag for tag in norms if tag.startswith("grad_norm/block")] == ["grad_norm/block_001"]


def test_blocks_by_pattern():
    net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    host, batch = Host(net), torch.randn(3, 4)
    assert logged(host, batch, callback=GradientNorms(r"net\.[12]"))[0]["grad_norm/block_000"] == autograd_norm(
        host, batch, net[1]
    )
    with pytest.raises(ValueError, match=r"matches blocks='layers'.*net\.0"):
        logged(host, batch, callback=GradientNorms("layers"))


def test_one_point_per_logged_optimiser_step_from_the_first():
    points = logged(Host(nn.Linear(4, 4)), torch.randn(3, 4), steps=14, accumulate_grad_batches=2, log_every_n_steps=3)
    assert [step for step, norms in points.items() if "grad_norm/total" in norms] == [0, 3, 6]


@pytest.mark.parametrize(("scale", "underflowed"), [(1e-30, 0), (1e30, 0), (1e-44, 2)])
def test_tiny_and_huge_norms(scale, underflowed):
    host, batch = Host(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), scale=scale), torch.randn(3, 4)
    norms = logged(host, batch)[0]
    assert norms["grad_norm/total"] == autograd_norm(host, batch, host)
    assert norms["grad_underflow/blocks"] == underflowed


@pytest.mark.parametrize("fused", [False, True])
def test_the_loss_scale_is_removed_and_overflow_steps_are_left_out(fused):
    host, batch = Host(nn.Linear(4, 4), fused=fused), torch.randn(3, 4)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, backoff_factor=2.0**-14)  # the first step overflows
    points = logged(host, batch, steps=2, log_every_n_steps=1, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert "grad_norm/total" not in points.get(0, {})
    assert points[1]["grad_norm/total"] == pytest.approx(autograd_norm(host, batch, host).expected, rel=1e-2)


@pytest.mark.parametrize(("second_every", "log_every"), [(1, 1), (4, 2), (3, 5)])
def test_two_optimisers_give_one_whole_point_on_each_step_of_the_loss(second_every, log_every):
    recorder = fit(TwoOptimizers(second_every), range(12), GradientNorms(), log_every_n_steps=log_every)
    for tag, norm in (("total", 13), ("block_000", 5), ("block_001", 12)):
        assert recorder.curves[f"grad_norm/{tag}"] == [(step, norm) for step in range(0, 12, log_every)]
    assert all(step == batch for step, batch in recorder.curves["batch"])


def test_an_optimiser_that_holds_no_gradient_on_logged_steps_is_shown_by_an_earlier_step():
    recorder = fit(TwoOptimizers(4, toggled=True), range(13), GradientNorms(), log_every_n_steps=4)
    assert recorder.curves["grad_norm/block_001"] == [(4, 12), (8, 12), (12, 12)]


def test_lbfgs_is_read_where_its_step_starts():
    host, batch = Host(nn.Linear(4, 4), optimizer=torch.optim.LBFGS, lr=0.5, max_iter=4), torch.randn(9, 4)
    start = autograd_norm(host, batch, host)
    curve = fit(host, [batch] * 2, GradientNorms(), log_every_n_steps=1).curves["grad_norm/total"]
    assert [step for step, _ in curve] == [0, 1] and curve[0][1] == start


def test_readings_are_kept_with_no_logger():
    host, batch, callback = Host(nn.Linear(400, 400)), torch.randn(3, 400), GradientNorms()
    fit(host, [batch], callback, logger=False)
    assert callback.norms[0]["grad_norm/total"] == autograd_norm(host, batch, host)
