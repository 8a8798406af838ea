import csv
import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest

from skipnorm.errors import UserError
from skipnorm.reporting.collect import collect
from skipnorm.reporting.report import write_report
from skipnorm.reporting.styles import styles
from skipnorm.reporting.verdicts import compare
from skipnorm.runs import Result, RunFolder
from skipnorm.tasks.task import ACCURACY
from tests.helpers import configure, run

CONFIG = configure().plain()
HOSTILE = "=1+<script>alert(1)</script>|$x^{$_\\"


def write_run(root, seed, accuracy, residual="add", lr=0.001, status="ok", data="same", activation="relu", keys=None):
    config = {
        **CONFIG,
        "seed": seed,
        "choices": {**CONFIG["choices"], "residual": residual},
        "residual": {"_target_": residual},
        "optim": {**CONFIG["optim"], "lr": lr},
        "model": {**CONFIG["model"], "activation": activation},
    }
    for key, value in (keys or {}).items():
        section, name = key.split(".")
        config[section] = {**config[section], name: value}
    metrics = {"val/acc": accuracy, "val/loss": 1 - accuracy, "test/acc": 1 - accuracy} if status == "ok" else {}
    history = [{"step": 0, "train/loss": 0.7}, {"step": 5, "train/loss": 0.4}, {"step": 5, **metrics}]
    folder = RunFolder(root / f"run{len(list(root.glob('run*')))}")
    result = Result(status, config, {"data": data}, metrics=metrics, history=history, parameters=9, monitor=ACCURACY)
    result.train_seconds = 1.0
    result.diagnosis = [{"kind": "diverged", "evidence": "It blew up.", "advice": "Try less."}] * (status == "diverged")
    folder.write_result(result)
    row = {"grad_norm": 0.1, "activation_rms": 1.0, "underflow": False}
    folder.write_profiles([{"step": step, "block": block, **row} for step in (0, 4) for block in (0, 1)])
    return folder


@pytest.fixture(autouse=True)
def no_figures():
    """They take most of the time. The report that is made by the command has them."""
    with patch("skipnorm.reporting.report._draw", return_value=[]):
        yield


def test_of_two_runs_with_one_seed_the_newer_counts(tmp_path):
    for accuracy in (0.6, 0.9, 0.7):
        write_run(tmp_path, 0, accuracy)
    study = collect([tmp_path])
    assert study.variants[0].by_seed("val/acc") == {0: 0.7} and len(study.notes) == 2


def test_a_report_replaces_only_its_own_files(tmp_path):
    write_run(tmp_path, 0, 0.6)
    (tmp_path / "report").mkdir()
    (tmp_path / "report/summary.md").write_text("mine")
    with pytest.raises(UserError, match=r"summary.md is not part of a skipnorm report.*--out"):
        write_report([tmp_path], [])
    assert [file.read_text() for file in (tmp_path / "report").iterdir()] == ["mine"]
    for _ in range(2):
        assert write_report([tmp_path], [], tmp_path / "elsewhere").page.exists()


def test_a_format_1_run_and_a_later_one_on_the_same_files_are_one_variant(tmp_path):
    write_run(tmp_path, 0, 0.6, data="of the files")
    later = write_run(tmp_path, 1, 0.7, data="of the rows")
    result = later.read_result()
    result.versions["data_files"] = "of the files"
    later.write_result(result)
    assert [len(variant.runs) for variant in collect([tmp_path]).variants] == [2]


def test_variants_are_grouped_ranked_by_validation_and_compared_by_seed(tmp_path):
    for seed, luck in enumerate([0.0, 0.1, 0.2]):
        write_run(tmp_path, seed, 0.6 + luck)
        write_run(tmp_path, seed, 0.62 + luck + seed / 1000, "rezero")
        write_run(tmp_path, seed, 0.59 + luck * 1.05, "gated")
        write_run(tmp_path, seed, 0.99, "none", status="diverged" if seed else "ok")
    write_run(tmp_path, 0, 0.1, status="interrupted")
    write_run(tmp_path, 0, 0.5, "broken").result.write_text("{")
    report = write_report([tmp_path], [])
    assert [list(row.values())[:3] for row in report.table] == [
        ["residual=rezero", "3 ok", "72.1 (47.0 to 97.2)"],
        ["residual=add", "3 ok", "70.0 (45.1 to 94.9)"],
        ["residual=gated", "3 ok", "69.5 (43.4 to 95.6)"],
        ["residual=none", "2 diverged, 1 ok", "99.0"],
    ]
    assert report.verdicts[0] == (  # here, what wins on validation loses on test
        "residual=rezero is worse than residual=add: test accuracy differs by -2.1 (-2.5 to -1.7) points over 3 seeds, "
        "for 1.00× the time and 1.00× the parameters."
    )
    assert "rezero is better" in write_report([tmp_path], [], metric="val/loss").verdicts[0]
    assert "gated is equal to residual=add within 5 points" in write_report([tmp_path], [], margin=5).verdicts[1]
    with pytest.raises(UserError, match=r"No run has the metric f2\. Choose from: test/acc, val/acc"):
        write_report([tmp_path], [], metric="f2")
    assert "run13" in report.notes[0] and "run12" in report.notes[1]
    with pytest.raises(UserError, match="No variant has residual=dense"):
        write_report([tmp_path], ["residual=dense"])


def test_runs_on_different_data_are_never_averaged(tmp_path):
    write_run(tmp_path, 0, 0.6), write_run(tmp_path, 1, 0.9, data="other")
    report = write_report([tmp_path], [])
    assert len(report.table) == 2 and "different sets of data" in report.notes[0]


@pytest.mark.parametrize(
    ("key", "tokens", "fair"),
    [
        ("data.test_size", 0, 0),
        ("trainer.limit_test_batches", 0, 0),
        ("data.max_length", 0, 1),
        ("data.max_length", 1, 0),
    ],
)
def test_only_runs_that_were_scored_on_the_same_examples_are_compared(tmp_path, key, tokens, fair):
    for folder in (write_run(tmp_path, 0, 0.6), write_run(tmp_path, 0, 0.7, keys={key: 7})):
        result = folder.read_result()
        result.data, result.metrics["test/targets"] = {"rows": {"test": 10}}, 500 if tokens else 10
        folder.write_result(result)
    (verdict,) = write_report([tmp_path], []).verdicts
    assert (f"different examples: {key} differs" not in verdict) == fair


@pytest.mark.parametrize("follows", [True, False])
def test_a_grid_shows_each_variant_at_its_best_rate_and_keeps_every_row(tmp_path, follows):
    for residual, scores in {"add": (0.6, 0.7, 0.6), "none": (0.5, 0.6, 0.65)}.items():
        for lr, score in zip((0.001, 0.01, 0.1), scores, strict=True):
            write_run(tmp_path, 0, score, residual, lr, keys={"optim.embedding_lr": lr if follows else 0.01})
    report = write_report([tmp_path], [])
    assert [row["rate"] for row in report.table] == ["0.001", "0.01 (best)", "0.1", "0.001", "0.01", "0.1 (best)"]
    assert "is the highest tried" in report.notes[0] and report.notes[0].endswith("it: 0.1 for residual=none.")
    assert "| 1 (needs 3) | 0.1 (edge) |" in (tmp_path / "report/verdicts.md").read_text()
    assert len(report.verdicts) == 1 and len(write_report([tmp_path], ["optim.lr=0.001"]).verdicts) == 5


def test_a_leaderboard_names_each_variant_by_its_change(tmp_path):
    changes = {
        "baseline": {},
        "model.depth=1": {"model.depth": 1},
        "model.final_norm=false": {"model.final_norm": False},
        "model=postnorm": {"choices.model": "postnorm", "model.final_norm": False},
        "residual=attention": {"choices.residual": "attention"},
        "residual=attention residual.groups=8": {"choices.residual": "attention", "residual.groups": 8},
        "optim.embedding_lr=0.005": {"optim.embedding_lr": 0.005},
    }
    for index, keys in enumerate(changes.values()):
        for lr in (0.001, 0.002):
            write_run(
                tmp_path, 0, 0.9 - index / 10 + lr, lr=lr, keys={"optim.embedding_lr": lr, "model.depth": 3} | keys
            )
    assert [verdict.name for verdict in compare(collect([tmp_path]), []).verdicts] == list(changes)


def test_each_version_of_a_scheme_is_tuned_on_its_own_rates(tmp_path):
    for code, lr in (("old", 0.1), ("old", 0.2), ("new", 0.2), ("new", 0.4)):
        result = (folder := write_run(tmp_path, 0, lr, lr=lr)).read_result()
        result.versions["code"] = code
        folder.write_result(result)
    found = {verdict.name: list(verdict.tuning.trials) for verdict in compare(collect([tmp_path]), []).verdicts}
    assert found == {"code=old": [0.1, 0.2], "code=new": [0.2, 0.4]}


def test_a_baseline_without_a_score_is_named_as_the_cause(tmp_path):
    write_run(tmp_path, 0, 0.6, status="failed"), write_run(tmp_path, 0, 0.6, "none")
    (verdict,) = write_report([tmp_path], ["residual=add"]).verdicts
    assert verdict == "residual=none cannot be judged, since residual=add has no test accuracy (1 failed)."


@pytest.mark.parametrize(
    ("gated", "winner", "against"), [(0.6, "residual=add", "it"), (0.8, "residual=gated", "residual=add")]
)
def test_the_headline_names_the_best_on_validation_and_counts_the_verdicts(tmp_path, gated, winner, against):
    write_run(tmp_path, 0, 0.7), write_run(tmp_path, 0, gated, "gated"), write_run(tmp_path, 0, 0.5, "none")
    headline = write_report([tmp_path], []).headline
    assert headline.startswith(f"{winner} ranks first") and headline.endswith(f"Against {against}: 2 too few seeds.")


def test_of_two_values_the_default_is_the_baseline(tmp_path):
    write_run(tmp_path, 0, 0.7, activation="gelu"), write_run(tmp_path, 0, 0.6)
    assert compare(collect([tmp_path]), []).baseline.name == "model.activation=relu"


@pytest.mark.parametrize(("depths", "named", "colours"), [(3, 6, 3), (9, 18, 7), (20, 7, 7)])
def test_named_variants_can_be_told_apart_and_a_value_keeps_its_colour(tmp_path, depths, named, colours):
    for depth in range(1, depths + 1):
        for residual in ("add", "none"):
            write_run(tmp_path, 0, depth / 30, residual, keys={"model.depth": depth})
    looks = [look for look in styles(compare(collect([tmp_path]), [])).values() if "label" in look]
    assert len({(look["color"], look["linestyle"]) for look in looks}) == len(looks) == named
    assert len({look["color"] for look in looks}) == colours


def test_a_model_keeps_its_colour_with_and_without_skips_when_three_keys_vary(tmp_path):
    for depth, frozen in [(2, False), (8, False), (32, False), (100, False), (8, True)]:
        for residual in ("add", "none"):
            write_run(tmp_path, 0, 0.5, residual, keys={"model.depth": depth, "model.frozen": frozen})
    looks = [(verdict.tuning.values, look) for verdict, look in styles(compare(collect([tmp_path]), [])).items()]
    colours = {(values["model.depth"], values["model.frozen"], look["color"]) for values, look in looks}
    dashes = {(values["residual"], look["linestyle"]) for values, look in looks}
    assert len(colours) == len({colour for *_, colour in colours}) == 5
    assert dashes == {("add", "-"), ("none", "--")}


@pytest.fixture(scope="module")
def hostile_report(tmp_path_factory):
    root = tmp_path_factory.mktemp("hostile")
    for lr in (0.001, 0.01):
        (
            write_run(root, 0, 0.7, lr=lr),
            write_run(root, 0, 0.6, lr=lr, activation=HOSTILE, status="diverged" if lr > 0.001 else "ok"),
        )
    done = run("report", ".", cwd=root, python=(sys.executable, "-X", "importtime"))
    assert HOSTILE in done.stdout.splitlines()[-1] and "torch" not in done.stderr
    return root / "report"


def test_values_stay_text_in_every_table(hostile_report):
    rows = list(csv.DictReader((hostile_report / "summary.csv").read_text().splitlines()))
    assert {row["model.activation"] for row in rows} == {"relu", f"'{HOSTILE}"}
    assert r"\<script\>alert(1)\</script\>\|\$x" in (hostile_report / "summary.md").read_text()
    assert r"\textbar{}\$x\textasciicircum{}\{\$\_\textbackslash{} &" in (hostile_report / "summary.tex").read_text()
    for kind in ("png", "svg", "pdf"):
        drawn = {file.stem for file in hostile_report.glob(f"*.{kind}")}
        assert drawn == {"ranking", "cost", "curves", "depth", "heatmap", "rates"}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_tables_compile(tmp_path, hostile_report):
    tables = "\n".join((hostile_report / name).read_text() for name in ("summary.tex", "verdicts.tex"))
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{start}\n{tables}\\end{{document}}")
    subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], cwd=tmp_path, check=True, capture_output=True)


@pytest.mark.skipif(not (shutil.which("chromium") or shutil.which("google-chrome")), reason="needs Chromium")
def test_the_page_alone_shows_everything_in_a_browser(tmp_path, hostile_report):
    from playwright.sync_api import sync_playwright

    address, events = shutil.copy(hostile_report / "index.html", tmp_path / "page.html").as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("google-chrome")
        ).new_page(viewport={"width": 390, "height": 800})
        page.on("request", lambda request: events.append(request.url))
        page.on("dialog", lambda dialog: (events.append("a script ran"), dialog.dismiss()))
        page.goto(address)
        assert HOSTILE in page.locator(".verdict").inner_text()
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
        page.locator("#verdicts a", has_text="script").click()
        page.locator(":target summary", has_text="diverged").click()
        assert "It blew up. Try less." in page.locator(":target details[open]").inner_text()
        assert page.locator(":target details[open] svg").first.is_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert [event for event in events if not event.startswith("data:")] == [address]
