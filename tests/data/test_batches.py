import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from skipnorm.data.batches import EvaluationBatches, Share, TrainingBatches
from skipnorm.data.corpus import Split
from skipnorm.data.splits import balanced_order, hold_out
from skipnorm.data.tokenizer import truncate

SIZES = {"examples": st.integers(1, 40), "batch_size": st.integers(1, 9), "ranks": st.integers(1, 4)}


def numbered(examples):
    """Example i is labelled i, and has i % 4 tokens."""
    rows = np.arange(examples)
    return Split(np.zeros(4, np.int32), np.stack([0 * rows, rows % 4], axis=1), rows, max_length=2)


def labels(batches):
    return [batch.labels.tolist() for batch in batches]


@given(**SIZES, accumulation=st.integers(1, 3))
def test_steps_hold_the_same_examples_however_they_are_shared_out(examples, batch_size, ranks, accumulation):
    split = numbered(examples)
    whole = TrainingBatches(split, batch_size * accumulation, 1, 7, Share())
    shared = [TrainingBatches(split, batch_size, accumulation, 7, Share(rank, ranks)) for rank in range(ranks)]
    for _ in range(2):
        steps, parts = labels(whole), [list(batches) for batches in shared]
        assert sorted(row for step in steps for row in step) == list(range(examples))
        assert {len(part) for part in parts} == {len(steps) * accumulation} == {len(shared[0])}
        for index, step in enumerate(steps):
            batches = [batch for part in parts for batch in part[index * accumulation :][:accumulation]]
            assert sorted(row for batch in labels(batches) for row in batch) == sorted(step)
            assert {batch.step_examples for batch in batches} == {len(step)}
    assert shared[0].tokens == 2 * sum(min(row % 4, 2) for row in range(examples))


@given(**SIZES)
def test_evaluation_counts_each_example_once(examples, batch_size, ranks):
    parts = [labels(EvaluationBatches(numbered(examples), batch_size, Share(rank, ranks))) for rank in range(ranks)]
    assert len({len(part) for part in parts}) == 1
    assert sorted(row for part in parts for batch in part for row in batch) == list(range(examples))


def test_each_epoch_and_seed_has_its_own_order():
    first, second = (TrainingBatches(numbered(50), 50, 1, seed, Share()) for seed in (0, 1))
    assert len({str(labels(batches)) for batches in (first, first, second)}) == 3


@given(st.lists(st.integers(2, 60), min_size=2, max_size=4))
def test_held_out_rows_and_prefixes_are_stratified(counts):
    classes = np.repeat(np.arange(len(counts)), counts)
    kept, held = hold_out(classes, 0.1)
    assert sorted([*kept, *held]) == list(range(len(classes)))
    assert np.bincount(classes[held]).tolist() == [max(1, round(0.1 * count)) for count in counts]
    half = classes[balanced_order(classes)][: len(classes) // 2]
    assert np.abs(np.bincount(half) - np.array(counts) / 2).max() <= 2


def test_validation_is_cut_in_runs_of_neighbours():
    _, held = hold_out(np.repeat([0, 1], 12_500), 0.1)
    assert len(held) == 2_500
    assert set(np.unique(held // 10, return_counts=True)[1]) == {10}


def test_a_long_text_keeps_its_start_and_end():
    assert truncate(np.arange(20), 8).tolist() == [0, 1, 14, 15, 16, 17, 18, 19]
    assert truncate(np.arange(20), 1).tolist() == [19]
