"""What TensorBoard's own backend makes of our event files."""

import json
import math

import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from werkzeug.test import Client

from tests.helpers import scalars, train

RUNS = {
    "plain": ["trainer.max_steps=32", "trainer.val_check_interval=4", "optim.lr=0.02"],
    "bare": ["model=postnorm", "norm=none", "residual=none", "model.depth=8", "model.output_gain=gpt2"],
    "diverged": ["optim.lr=1e12", "norm=none"],
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("runs")
    folders = {name: train(logdir / name, *overrides)[1] for name, overrides in RUNS.items()}
    events = EventMultiplexer().AddRunsFromDirectory(str(logdir)).Reload()
    return folders, events, {name: json.loads(folder.result.read_bytes()) for name, folder in folders.items()}


def ask(events, route, **request):
    plugin = HParamsPlugin(TBContext(data_provider=MultiplexerDataProvider(events, "")))
    return Client(plugin.get_plugin_apps()[route]).post(json=request).json


def test_hparams_filter_by_the_schemes_and_show_what_varies_first(runs):
    _, events, results = runs
    columns = ask(events, "/experiment")["hparamInfos"]
    assert [column["name"] for column in columns[:5]] == ["depth", "lr", "model", "norm", "residual"]
    assert columns[5]["name"] == "setting/model.final_norm" and "${" not in str(columns)
    for column in columns[2:5]:
        used = {name: result["config"]["choices"][column["name"]] for name, result in results.items()}
        assert set(column["domainDiscrete"]) == set(used.values())
        for value in column["domainDiscrete"]:
            kept = sessions(events, {"hparam": column["name"], "filterDiscrete": [value]})
            assert set(kept) == {name for name in used if used[name] == value}
    every_box = [
        {"hparam": it["name"], "filterDiscrete": it["domainDiscrete"]} for it in columns if "domainDiscrete" in it
    ]
    assert set(sessions(events, *every_box)) == set(RUNS)


def sessions(events, *filters):
    groups = ask(events, "/session_groups", colParams=filters, sliceSize=99, allowedStatuses=["STATUS_SUCCESS"])
    return {group["name"]: group for group in groups["sessionGroups"]}


def test_hparams_open_with_the_numbers_of_the_result(runs):
    folders, events, results = runs
    shown = [metric["name"]["tag"] for metric in ask(events, "/experiment")["metricInfos"][1:5]]
    rows = sessions(events)
    for name in ("plain", "bare"):
        values, result = {it["name"]["tag"]: it["value"] for it in rows[name]["metricValues"]}, results[name]
        assert [values[tag] for tag in shown] == pytest.approx([result["metrics"][tag[5:]] for tag in shown])
        assert rows[name]["hparams"]["lr"] == result["config"]["optim"]["lr"]
    assert rows["plain"]["hparams"].keys() == rows["bare"]["hparams"].keys()
    last_point = scalars(folders["plain"])["val/loss"][-1][1]
    assert last_point != pytest.approx(results["plain"]["metrics"]["val/loss"])  # the best step is not the last


def test_the_first_chart_shows_a_vanishing_gradient(runs):
    folders = runs[0]
    first = {name: min(scalars(folders[name]).items())[1][0][1] for name in ("plain", "bare")}
    rows = folders["bare"].read_profiles()[0]
    assert first["bare"] == pytest.approx(math.log10(rows[0]["stream_grad"] / rows[-1]["stream_grad"]))
    assert first["bare"] < -3 and abs(first["plain"]) < 1


@pytest.mark.parametrize("name", ["bare", "diverged"])
def test_the_diagnosis_is_under_text(runs, name):
    _, events, results = runs
    (text,) = events.Tensors(name, "diagnosis/text_summary")
    paragraphs = text.tensor_proto.string_val[0].decode().split("\n\n")
    for paragraph, finding in zip(paragraphs, results[name]["diagnosis"], strict=True):
        assert finding["evidence"] in paragraph and finding["advice"] in paragraph
