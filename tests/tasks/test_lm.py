import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from skipnorm import Layout, Predictor
from skipnorm.cli.report import report
from skipnorm.data.corpus import Split
from skipnorm.inference.evaluating import evaluate
from skipnorm.tasks.lm import START, LanguageModelling
from tests.helpers import LM, run, train, untrained

TEXTS = [f"Café №{n}: “très” bon,  n'est-ce pas?\n映画 {'x' * n}" for n in range(30)]


@given(st.lists(st.integers(0, 12), min_size=1, max_size=6).filter(any), st.integers(1, 5), st.booleans())
def test_windows_stay_inside_their_texts_and_evaluation_predicts_each_token_once(lengths, size, training):
    ends = np.cumsum(lengths)
    split = Split(np.arange(ends[-1]) + 1, np.stack([ends - lengths, ends], axis=1), np.zeros(len(ends)), size)
    examples = LanguageModelling().examples(split, Tokenizer(models.WordLevel({START: 0})), training)
    windows = examples.take(np.arange(examples.count), None)
    for tokens, targets in windows:
        (text,) = set(np.searchsorted(ends, targets))
        assert tokens.tolist() == [0 if target - 1 == split.spans[text, 0] else target - 1 for target in targets]
        assert len(tokens) == min(size, lengths[text]) if training else len(tokens) <= size
    predicted = np.concatenate([window.targets for window in windows])
    assert (np.unique(predicted) if training else predicted).tolist() == split.tokens.tolist()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("lm")
    for split, texts in {"train": TEXTS[:20], "val": TEXTS[20:25], "test": TEXTS[25:]}.items():
        (root / "texts").mkdir(exist_ok=True)
        (root / "texts" / f"{split}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    own = ["data=custom", f"data.path={root}/texts", *(f"data.{name}_size=null" for name in ("train", "val", "test"))]
    return train(root / "run", *own, "data.vocabulary=270", "trainer.max_steps=60", "optim.lr=0.01", base=LM)


def nats(predictor, text):
    """One window at a time, each alone in its batch."""
    tokenizer = predictor.metadata.tokenizer
    ids = torch.tensor([tokenizer.token_to_id(START), *tokenizer.encode(text).ids])
    windows = zip(ids[:-1].split(16), ids[1:].split(16), strict=True)
    losses = [
        F.cross_entropy(predictor.model(x, Layout.from_lengths([len(x)])), y, reduction="none") for x, y in windows
    ]
    return torch.cat(losses).detach().double()


def test_metrics_agree_with_a_count_made_from_the_raw_texts(trained):
    result, folder = trained
    predictor = Predictor(folder.path)
    losses = torch.cat([nats(predictor, text) for text in TEXTS[25:]])
    expected = {
        "test/loss": losses.mean().item(),
        "test/perplexity": losses.mean().exp().item(),
        "test/bits_per_byte": losses.sum().item() / math.log(2) / len("".join(TEXTS[25:]).encode()),
        "test/targets": len(losses),
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert evaluate(predictor, {}, "test") == pytest.approx(expected, rel=1e-4)
    assert (result.monitor.name, result.monitor.mode, result.diagnosis) == ("val/loss", "min", [])


def test_predict_gives_each_texts_loss(tmp_path, trained):
    path = trained[1].path
    known, empty, strange = map(
        json.loads, run("predict", path, TEXTS[3], "", "qqq zzz", cwd=tmp_path).stdout.splitlines()
    )
    assert known["loss"] == pytest.approx(nats(Predictor(path), TEXTS[3]).mean().item(), rel=1e-4)
    assert known["perplexity"] == pytest.approx(math.exp(known["loss"])) and known["loss"] < strange["loss"]
    assert empty == {"loss": None, "perplexity": None, "tokens": 0}


def test_a_folder_of_plain_text_trains(tmp_path):
    (tmp_path / "books").mkdir()
    for number in range(3):
        (tmp_path / "books" / f"{number}.txt").write_text("\n\n".join(TEXTS[number::3] * 9), encoding="utf-8")
    own = [
        "data=custom",
        f"data.path={tmp_path}/books",
        *(f"data.{name}_size=null" for name in ("train", "val", "test")),
    ]
    result, _ = train(tmp_path / "run", *own, base=LM)
    assert result.status == "ok" and result.metrics["test/targets"] > 100


def test_validation_is_a_fixed_subset_of_whole_texts():
    first, other = (untrained("task.scored_tokens=500", "data.val_size=null", f"seed={s}", base=LM)[1] for s in (0, 1))
    lengths = np.diff(first.corpus.val.spans)[:, 0]
    assert lengths[:-1].sum() < 500 <= lengths.sum()
    np.testing.assert_equal(first.corpus.val.spans, other.corpus.val.spans)


def test_the_report_ranks_by_loss(tmp_path, capsys):
    for rate in (1e-6, 1e-2):
        train(tmp_path / str(rate), f"optim.lr={rate}", base=LM)
    capsys.readouterr()
    report([tmp_path])
    header, _, best, _ = capsys.readouterr().out.strip().splitlines()[:4]
    assert "validation loss" in header and best.split()[0] == "optim.lr=0.01"
    assert "test/bits_per_byte mean" in (tmp_path / "report/summary.csv").read_text()
