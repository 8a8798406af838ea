"""A stopped and resumed run against an unbroken one."""

import csv

import pytest

from skipnorm.training import signals
from tests.helpers import assert_same_weights, scalars, train

# Three epochs of 3 steps, the last step of each short, with validations inside epochs and at their ends.
OPTIONS = [
    "+callbacks.stop._target_=tests.callbacks.SignalAt",
    "data.train_size=70",
    "data.batch_size=16",
    "trainer.accumulate_grad_batches=2",
    "trainer.max_steps=9",
    "trainer.val_check_interval=2",
    "trainer.log_every_n_steps=1",
    "norm=batch",
]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *OPTIONS)


def stop_and_resume(tmp_path, monkeypatch, stops, *options):
    path = tmp_path / "run"
    for step in stops:
        monkeypatch.setenv("SIGNAL_STEP", str(step))
        stopped, _ = train(path, *OPTIONS, *options)
        assert (stopped.status, stopped.steps) == ("interrupted", step + 1)
        signals.stop_requested.clear()
        path = path.rename(tmp_path / f"moved{step}")
    monkeypatch.delenv("SIGNAL_STEP")
    return train(path, *OPTIONS, *options)


@pytest.mark.parametrize("stops", [*([step] for step in range(9)), range(9)], ids=str)
def test_stopping_at_any_step_changes_nothing(tmp_path, monkeypatch, unbroken, stops):
    (expected, expected_folder), (result, folder) = unbroken, stop_and_resume(tmp_path, monkeypatch, stops)
    assert_same_weights(folder.last, expected_folder.last)
    assert_same_weights(folder.best, expected_folder.best)
    assert (result.metrics, result.history, result.train_tokens) == (
        expected.metrics,
        expected.history,
        expected.train_tokens,
    )
    assert folder.profiles.read_text() == expected_folder.profiles.read_text()
    assert scalars(folder) == scalars(expected_folder)


def test_the_csv_logger_keeps_its_earlier_rows(tmp_path, monkeypatch):
    _, folder = stop_and_resume(tmp_path, monkeypatch, [3], "logger=csv")
    rows = list(csv.DictReader((folder.path / "metrics.csv").read_text().splitlines()))
    assert [int(row["step"]) for row in rows if row["train/loss"]] == list(range(9))
    assert [int(row["step"]) for row in rows if row["val/acc"]] == [2, 4, 6, 8, 9]
