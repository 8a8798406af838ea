import math
import signal
from itertools import chain
from unittest.mock import patch

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from omegaconf import OmegaConf

import skipnorm
from skipnorm.components import CONF
from skipnorm.errors import UserError
from skipnorm.launch import signals
from skipnorm.launch.comparing import Comparison
from skipnorm.reporting import collect, verdicts
from skipnorm.runs import Monitor, Result, find_run_folders
from tests.helpers import HOPS, choices, command, refusal

COMPARE = ["experiment=compare", *HOPS, "hydra/launcher=basic"]
IDEAL_RATES = {"add": 0.003, "scaled": 0.006, "gated": 1.0, "none": None}  # None diverges at any rate


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """The command, with made-up scores in place of each round. It returns the residual, rate and seed of each job."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("skipnorm.cli.train.report", lambda *_: None)
    rounds, compose, composed = Comparison.rounds, ConfigLoaderImpl.load_sweep_config, {}

    def compose_once(loader, sweep, lines):  # it is most of these tests' time
        if (key := frozenset(lines)) not in composed:
            composed[key] = compose(loader, sweep, lines)
        return composed[key]

    def run(*arguments, after_job=lambda: None):
        ran = []

        def play(comparison, width):
            for job in chain.from_iterable(rounds(comparison, width=2)):
                name, rate = job.settings.choices.residual, job.settings.optim.lr
                result = Result("diverged", job.settings.plain(), monitor=Monitor())
                if ideal := IDEAL_RATES[name]:
                    miss = abs(math.log(rate / ideal))
                    result.status, result.metrics = "ok", {"val/loss": miss, "test/loss": -miss}
                job.folder.write_result(result)
                ran.append((name, rate, job.settings.seed))
                after_job()
            yield []

        with (
            patch.object(Comparison, "rounds", play),
            patch.object(ConfigLoaderImpl, "load_sweep_config", compose_once),
        ):
            command(*COMPARE, *arguments)
        return ran

    return run


def test_each_variant_is_tuned_on_validation_and_then_runs_fresh_seeds(compare):
    ran = compare("residual=scaled,gated,none", "seed=1")
    assert {name: [job[1:] for job in ran if job[0] == name] for name in ("scaled", "gated", "none")} == {
        "scaled": [(0.0015, 0), (0.003, 0), (0.006, 0), (0.012, 0), (0.006, 1)],
        "gated": [(0.0015, 0), (0.003, 0), (0.006, 0), (0.012, 0), (0.024, 0), (0.024, 1)],
        "none": [(0.0015, 0), (0.003, 0), (0.006, 0), (0.00075, 0), (0.000375, 0)],
    }
    assert ran.index(("scaled", 0.006, 1)) < ran.index(("none", 0.0015, 0))  # two variants at a time


def test_a_comparison_goes_on_in_its_own_folder_and_another_gets_a_new_one(compare, tmp_path):
    def stopped(*arguments):
        with signals.borrowed(), pytest.raises(SystemExit) as stop:
            compare(*arguments, after_job=lambda: signal.raise_signal(signal.SIGINT))
        assert stop.value.code == 130

    typed = ["residual=scaled", "optim.lr=0.0001,0.004,0.1"]  # a scheme alone meets the plain one
    stopped(*typed)
    ran = compare(*typed, "seed=1,2")
    assert (ran[0], len(ran)) == (("add", 0.004, 0), 9)
    assert compare(*typed) == [("add", 0.004, 3), ("scaled", 0.004, 3)]
    stopped('variants=["residual=gated","norm=layer"]', typed[1])
    assert sorted(len(find_run_folders([folder])) for folder in tmp_path.glob("outputs/compare/*")) == [1, 12]


@pytest.mark.parametrize(
    ("arguments", "baseline"),
    [
        (['variants=["model.depth=3 residual=add,scaled"]', "model.depth=1"], "residual=add model.depth=1"),
        (['variants=["residual=add"]', "residual=scaled"], "residual=scaled"),
        (['variants=["residual=add"]', "residual=scaled,scaled"], "residual=scaled"),
    ],
)
def test_listed_changes_are_judged_against_what_they_change(compare, tmp_path, arguments, baseline):
    compare(*arguments)
    assert verdicts.compare(collect.collect([tmp_path]), []).baseline.name == baseline


@pytest.mark.parametrize(
    "entries",
    [
        ["residual=gated residual.bias=4"],
        ["residual=gated residual.bias=4", "residual=scaled", "optimizer=sgd", "scheduler=cosine"],
    ],
)
def test_a_name_has_the_options_that_were_typed_and_none_that_a_choice_brings(compare, tmp_path, entries):
    compare(f"variants={entries}", "seed=1")
    judged = verdicts.compare(collect.collect([tmp_path]), [])
    assert {verdict.name for verdict in judged.verdicts if verdict is not judged.baseline} == set(entries)


def test_real_runs_end_in_a_report_although_a_variant_is_refused(tmp_path, capsys):
    command(*COMPARE, 'variants=["norm=batch"]', "seed=1", "diagnostics.profiles=false", f"hydra.sweep.dir={tmp_path}")
    results = [folder.read_result() for folder in find_run_folders([tmp_path])]
    assert [result.config["choices"]["norm"] for result in results if result.status != "ok"] == ["batch"]
    tuned = [result for result in results if result.finished and result.config["seed"] == 0]
    (fresh,) = (result for result in results if result.config["seed"] == 1)
    assert fresh.config["optim"] == max(tuned, key=lambda result: result.metrics["val/acc"]).config["optim"]
    printed = capsys.readouterr().out
    assert printed.index("cannot go with a causal task") < printed.index("index.html")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["model.qk_norm=true"], "nothing to compare"),
        (["residual=gated", "optim.lr=0.1,fast"], "optim.lr='fast' is not valid"),
        (["variants=rms"], "must be a list"),
    ],
)
def test_a_faulty_comparison_is_refused_before_any_job(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    assert words in refusal(monkeypatch, capsys, *COMPARE, *arguments)
    assert not list(tmp_path.iterdir())


def test_python_does_not_take_a_comparison_for_one_run():
    with pytest.raises(UserError, match="makes one run"):
        skipnorm.train("experiment=compare")


def test_the_leaderboard_lists_every_choice():
    listed = OmegaConf.load(CONF / "experiment/leaderboard.yaml").variants
    every = {f"{group}={name}" for group in ("model", "norm", "residual") for name in choices(group)}
    assert every - set(listed) == {"model=prenorm", "norm=layer", "residual=add", "norm=batch"}
