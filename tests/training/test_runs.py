"""Whole jobs, in this process."""

import csv
import errno
import io
import json
import math
import platform
import re
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import mannwhitneyu

from skipnorm import Predictor, devices
from skipnorm.data.batches import EvaluationBatches
from skipnorm.errors import UserError
from skipnorm.inference.evaluating import evaluate
from skipnorm.inference.stored import Metadata
from skipnorm.kernels import launch
from skipnorm.launch.job import run_job
from skipnorm.runs import RunFolder
from skipnorm.training.trainer import SafeCheckpointIO
from tests.helpers import HOPS, LM, TINY, assert_same_weights, configure, scalars, train, untrained, weights

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_logged_norms_equal_autograds_before_clipping(tmp_path):
    options = ["model.dropout=0", "optim.clip=1e-4", "residual=highway"]
    logged = {tag: points[0] for tag, points in scalars(train(tmp_path, *options)[1]).items()}
    module, data = untrained(*options)
    model, batch = module.model, next(iter(data.train_dataloader()))
    loss = F.cross_entropy(model(batch.tokens, batch.layout), batch.targets)
    block = model.encoder.blocks[1]
    groups = {
        "grad_norm/embedding": [model.embedding],
        "grad_norm/block_001": [block],
        "grad_norm_attention/block_001": [block.attention.branch],
        "grad_norm_feed_forward/block_001": [block.feed_forward.branch],
        "grad_norm_norm/block_001": [block.attention.norm_before, block.feed_forward.norm_before],
        "grad_norm_residual/block_001": [block.attention.residual, block.feed_forward.residual],
        "grad_norm/head": [model.encoder.final_norm, model.head],
        "grad_norm/total": [model],
    }
    for tag, modules in groups.items():
        gradients = torch.autograd.grad(loss, [p for module in modules for p in module.parameters()], retain_graph=True)
        assert logged[tag] == pytest.approx((0, math.hypot(*(gradient.norm() for gradient in gradients))), rel=1e-4)
    assert logged["train/loss"] == pytest.approx((0, loss.item()), rel=1e-5)


@pytest.mark.parametrize(("steps", "validations"), [(1, [1]), (7, [3, 6, 7]), (6, [3, 6])])
def test_a_run_validates_at_its_last_step(tmp_path, steps, validations):
    result, folder = train(
        tmp_path, f"trainer.max_steps={steps}", "trainer.val_check_interval=3", "optim.warmup_steps=50"
    )
    assert [step for step, _ in scalars(folder)["val/acc"]] == validations
    assert (result.status, result.steps, result.metrics["test/examples"]) == ("ok", steps, 101)


@pytest.mark.skipif(not launch.has_kernels(torch.ones(1)), reason="needs the CPU kernels")
def test_compiling_kernels_is_not_counted_as_training_time(tmp_path, monkeypatch):
    clock, hour = time.perf_counter, 3600
    monkeypatch.setattr(launch, "_workers", {})
    monkeypatch.setattr(launch, "_compile_seconds", [])
    with patch.object(launch, "_compile", wraps=launch._compile) as compiling:
        monkeypatch.setattr(time, "perf_counter", lambda: clock() + hour * compiling.call_count)
        result, _ = train(tmp_path, "trainer.max_steps=2")
    assert compiling.called and 0 < result.train_seconds < hour


def test_the_best_checkpoint_is_tested_and_its_metrics_are_right(tmp_path):
    options = ["trainer.max_steps=null", "trainer.max_epochs=8", "trainer.val_check_interval=1.0", "optim.lr=0.02"]
    result, folder = train(tmp_path, *options)
    curve = [point for point in result.history if "val/acc" in point]
    best = max(curve, key=lambda point: (point["val/acc"], -point["val/loss"]))
    assert result.metrics["best_step"] == best["step"] < result.steps == 32
    data = untrained()[1]
    corpus = data.corpus
    assert result.train_tokens == 8 * sum(map(len, corpus.train.sequences(slice(None))))

    predictor = Predictor(folder.best)
    (batch,) = EvaluationBatches(data.examples("test"), 101)
    logits, truth = predictor.outputs(batch), batch.targets
    guess, margin = logits.argmax(1), logits[:, 1] - logits[:, 0]
    f1 = [2 * ((guess == c) & (truth == c)).sum() / ((guess == c).sum() + (truth == c).sum()) for c in (0, 1)]
    pairs = (truth == 0).sum() * (truth == 1).sum()
    expected = {
        "test/acc": (guess == truth).float().mean(),
        "test/loss": F.cross_entropy(logits, truth),
        "test/f1": sum(f1) / 2,
        "test/auroc": mannwhitneyu(margin[truth == 1], margin[truth == 0]).statistic / pairs,
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, abs=1e-4
    )
    assert predictor.metadata.labels == ["neg", "pos"]


def test_divergence_is_a_result(tmp_path):
    result, folder = train(tmp_path, "norm=none", "optim.lr=1e12", "trainer.max_steps=50", figure=True)
    stored = json.loads(folder.result.read_text(), parse_constant=pytest.fail)
    assert (stored["format"], stored["status"], stored["diagnosis"][0]["kind"]) == (2, "diverged", "diverged")
    assert result.steps < 10
    assert scalars(folder)["train/loss"] and folder.profile_figure.exists()


def test_a_seed_decides_a_run(tmp_path):
    first, again, other = (train(tmp_path / str(n), f"seed={seed}")[1] for n, seed in enumerate([0, 0, 1]))
    assert_same_weights(first.last, again.last)
    assert not torch.equal(*(weights(folder.last)["model.head.weight"] for folder in (first, other)))


def test_patience_stops_a_run_early(tmp_path):
    result, _ = train(tmp_path, "trainer.max_steps=200", "trainer.val_check_interval=1", "trainer.patience=2")
    assert (result.status, result.steps) == ("ok", result.metrics["best_step"] + 2)


def test_the_csv_logger_gets_the_gradient_norms(tmp_path):
    train(tmp_path, "logger=csv")
    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert any(row["grad_norm/block_001"] for row in rows) and rows[-1]["test/acc"]


def test_the_model_that_was_validated_is_the_one_that_is_stored(tmp_path):
    options = ["trainer.max_steps=20", "optim.lr=0.02"]
    averaged, folder = train(tmp_path / "ema", *options, "callbacks=ema")
    assert evaluate(Predictor(folder.path), {}, "val")["val/loss"] == pytest.approx(averaged.metrics["val/loss"])
    assert abs(averaged.metrics["val/loss"] - train(tmp_path / "plain", *options)[0].metrics["val/loss"]) > 1e-3


def test_averaging_leaves_the_linear_models_table_as_it_is(tmp_path):
    stored = weights(train(tmp_path, "callbacks=ema", "model.linear_share=0.5")[1].best)
    assert torch.equal(stored["model.linear.hashes"], untrained("model.linear_share=0.5")[0].model.linear.hashes)


def test_recomputing_changes_neither_weights_nor_profiles(tmp_path):
    plain, again = (train(tmp_path / on, "norm=batch", f"model.recompute={on}")[1] for on in ("false", "true"))
    assert_same_weights(plain.last, again.last)
    assert plain.profiles.read_text() == again.profiles.read_text()


def test_a_frozen_encoder_keeps_its_blocks(tmp_path):
    after, before = weights(train(tmp_path, "model.frozen=true")[1].last), untrained()[0].state_dict()
    assert all(torch.equal(after[name], weight) == (".blocks." in name) for name, weight in before.items())


def test_a_full_disk_is_named_and_keeps_the_previous_checkpoint(tmp_path):
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() > 500:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    save = torch.save
    SafeCheckpointIO().save_checkpoint({"step": 1}, tmp_path / "old" / "last.ckpt")
    with patch("torch.save", lambda checkpoint, file: save(checkpoint, Full())):
        with pytest.raises((OSError, RuntimeError)):
            SafeCheckpointIO().save_checkpoint({"step": torch.ones(999)}, tmp_path / "old" / "last.ckpt")
        assert run_job(configure(), RunFolder(tmp_path / "run")).error.startswith("The disk is full")
    assert [torch.load(file, weights_only=True) for file in (tmp_path / "old").iterdir()] == [{"step": 1}]


def test_a_job_whose_activations_cannot_fit_is_refused_before_its_model_is_built(tmp_path):
    with (
        patch.object(devices, "_memory", return_value=8e9),
        patch.object(Metadata, "build", side_effect=AssertionError),
    ):
        result = run_job(configure("model.depth=10000", "model.width=64", "data.batch_size=100"), RunFolder(tmp_path))
    assert re.search(r"needs at least [\d.]+ GB, and there are 8.0 GB.*model.recompute=true", result.error)


def test_one_job_at_a_time_holds_a_folder(tmp_path):
    with RunFolder(tmp_path).claimed(), pytest.raises(UserError, match="Another job is running"):
        train(tmp_path)
    assert train(tmp_path)[0].status == "ok"


@pytest.mark.skipif(
    not Path("/proc/cpuinfo").exists() or platform.machine() != "x86_64", reason="reads Linux's x86 flags"
)
def test_the_capabilities_that_decide_the_precision_are_the_ones_that_torch_reports():
    flags, capabilities = Path("/proc/cpuinfo").read_text().split(), torch.cpu.get_capabilities()
    assert {name: capabilities[name] for name in devices.CPU_BF16} == {name: name in flags for name in devices.CPU_BF16}
    assert devices.has_bf16("cpu") == ("avx512_bf16" in flags or "amx_bf16" in flags)


@pytest.mark.parametrize(
    ("native", "width", "chosen"), [(False, 512, "32-true"), (True, 256, "32-true"), (True, 512, "bf16-mixed")]
)
def test_precision_follows_the_hardware_and_the_width(native, width, chosen):
    with patch.object(devices, "has_bf16", return_value=native):
        assert devices.precision(configure("trainer.precision=auto", f"model.width={width}"), "cpu") == chosen


CUDA = "trainer.accelerator=cuda"


@pytest.mark.parametrize(
    ("base", "options"),
    [
        (TINY, "trainer.precision=bf16-mixed"),
        (TINY, "trainer.precision=64"),
        (TINY, "compile=true diagnostics.profile_every=4"),
        *(
            pytest.param(base, f"{CUDA} {option}", marks=needs_gpu)
            for base in (TINY, LM, HOPS)
            for option in (
                "",
                "trainer.precision=auto",
                "trainer.precision=16-mixed",
                "trainer.precision=auto compile=true",
            )
        ),
        pytest.param(TINY, f"{CUDA} trainer.precision=auto trainer=ddp", marks=needs_gpu),
        pytest.param(LM, f"{CUDA} trainer.precision=auto trainer=fsdp", marks=needs_gpu),
    ],
    ids=lambda value: value if isinstance(value, str) else configure(base=value).choices.task,
)
def test_other_arithmetic_gives_the_same_run(tmp_path, base, options):
    common = [
        *base,
        "model.dropout=0",
        "trainer.log_every_n_steps=1",
        "norm=rms",
        "model.depth=1",
        "trainer.max_steps=12",
    ]
    plain, other = train(tmp_path / "a", base=common)[1], train(tmp_path / "b", *options.split(), base=common)[1]
    assert scalars(other).keys() == scalars(plain).keys()
    for tag in ("train/loss", "grad_norm/total", "grad_norm/block_000"):
        assert scalars(other)[tag][0] == pytest.approx(scalars(plain)[tag][0], rel=0.03), tag
    # What each has learned, and not where it ends: a path that learns nothing would end near the start too.
    start = untrained(base=common)[0].state_dict()
    moves = [
        torch.cat([(weights(run.last)[name] - start[name]).flatten().float() for name in start if ".blocks." in name])
        for run in (plain, other)
    ]
    assert (moves[1] - moves[0]).norm() < 0.3 * moves[0].norm()


@needs_gpu
@pytest.mark.parametrize("base", [TINY, LM, HOPS], ids=["classify", "lm", "hops"])
def test_a_cuda_step_that_logs_nothing_does_not_wait_for_the_device(tmp_path, base):
    strict = "+callbacks.strict._target_=tests.callbacks.ForbidWaiting"
    result, _ = train(tmp_path, CUDA, "trainer.precision=auto", "trainer.max_steps=12", strict, base=base)
    assert (result.status, result.hardware["accelerator"]) == ("ok", "cuda")
