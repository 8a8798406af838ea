import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import datasets
import pytest

from skipnorm.data import corpus, sources
from skipnorm.data.corpus import load_corpus
from skipnorm.errors import UserError
from tests.helpers import configure


def write_imdb(folder, word="great", test_rows=20):
    """A folder in the Hub's layout: sorted by label, with an unlabelled third split."""
    splits = {
        "train": {
            "text": ["Awful.<br /><br />Don't\x85go"] * 20 + [f"{word} film!"] * 19 + [""],
            "label": [0] * 20 + [1] * 20,
        },
        "test": {"text": ["unseen awful"] * test_rows, "label": [row * 2 // test_rows for row in range(test_rows)]},
        "unsupervised": {"text": ["unlabelled"] * 5, "label": [-1] * 5},
    }
    (folder / "plain_text").mkdir(parents=True, exist_ok=True)
    for name, columns in splits.items():
        if columns["text"]:
            datasets.Dataset.from_dict(columns).to_parquet(folder / "plain_text" / f"{name}-00000-of-00001.parquet")
    return folder


def data(path, cache, *overrides):
    return configure(f"data.path={path}", f"data.cache_dir={cache}", *overrides, base=[]).data


@pytest.fixture
def imdb(tmp_path):
    return write_imdb(tmp_path / "imdb")


def test_the_vocabulary_is_trains_words_without_markup(imdb, tmp_path):
    loaded = load_corpus(data(imdb, tmp_path / "cache"))
    assert set(loaded.tokenizer.get_vocab()) == {"[UNK]", "awful", "don't", "go", "great", "film", "!"}
    assert [len(split) for split in (loaded.train, loaded.val, loaded.test)] == [36, 4, 20]
    assert all(set(split.labels) == {0, 1} for split in (loaded.train, loaded.val, loaded.test))


def test_small_subsets_hold_both_classes(imdb, tmp_path):
    loaded = load_corpus(data(imdb, tmp_path, "data.train_size=2", "data.val_size=2", "data.test_size=2"))
    assert all(sorted(split.labels) == [0, 1] for split in (loaded.train, loaded.val, loaded.test))


@pytest.mark.parametrize("kind", ["word", "bpe"])
def test_two_empty_caches_give_one_vocabulary(tmp_path, kind):
    settings = (
        configure(f"data.cache_dir={tmp_path / name}", f"data.tokenizer={kind}", f"seed={seed}")
        for seed, name in enumerate("ab")
    )
    first, second = (load_corpus(each.data) for each in settings)
    assert first.tokenizer.to_str() == second.tokenizer.to_str()
    assert (first.val.tokens == second.val.tokens).all()


def test_the_cache_follows_content_and_is_only_read_once_built(imdb, tmp_path):
    cache = tmp_path / "cache"
    load_corpus(data(imdb, cache))
    moved = shutil.copytree(imdb, tmp_path / "moved")
    with patch.object(corpus, "FileLock", side_effect=PermissionError):
        assert "great" in load_corpus(data(moved, cache, "data.max_length=3")).tokenizer.get_vocab()
    write_imdb(imdb, word="grand")
    assert "grand" in load_corpus(data(imdb, cache)).tokenizer.get_vocab()


def test_parallel_and_killed_builds_leave_one_whole_cache(imdb, tmp_path):
    settings = data(imdb, tmp_path / "cache")
    with patch.object(corpus.np, "save", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        load_corpus(settings)
    with patch.object(sources, "load_texts", wraps=sources.load_texts) as loads, ThreadPoolExecutor(3) as pool:
        assert {len(loaded.test) for loaded in pool.map(load_corpus, [settings] * 3)} == {20}
    assert loads.call_count == 1
    assert sum(entry.is_dir() for entry in (tmp_path / "cache").iterdir()) == 1


def test_imdb_comes_from_the_hub_by_default(imdb, tmp_path):
    on_hub = datasets.load_dataset(str(imdb))
    on_hub["unsupervised"] = datasets.Dataset.from_dict({"text": ["unlabelled"], "label": [-1]})
    with patch.object(datasets, "load_dataset", return_value=on_hub) as load:
        loaded = load_corpus(configure(f"data.cache_dir={tmp_path}", base=[]).data)
    load.assert_called_with("stanfordnlp/imdb")
    assert len(loaded.train) + len(loaded.val) == 40


def test_without_the_hub_both_ways_forward_are_named(tmp_path):
    with pytest.raises(UserError, match=r"stanfordnlp/imdb.*SKIPNORM_IMDB.*data=synthetic"):
        load_corpus(configure(f"data.cache_dir={tmp_path}", base=[]).data)


def test_an_empty_split_and_too_large_a_subset_are_refused(imdb, tmp_path):
    with pytest.raises(UserError, match=r"test split .* empty"):
        load_corpus(data(write_imdb(tmp_path / "other", test_rows=0), tmp_path))
    with pytest.raises(UserError, match=r"val_size=5 .* 4 examples.*held_out"):
        load_corpus(data(imdb, tmp_path, "data.val_size=5"))
