import csv
import io
import json
from unittest.mock import patch

import datasets
import pytest

from skipnorm.data import custom, tables
from skipnorm.data.sources import load_texts
from skipnorm.data.tables import Columns, read_file
from skipnorm.errors import UserError
from tests.helpers import configure

ROWS = [
    ('Fine, "really"; yes', "good"),
    ("NA", "bad"),
    ("two\nlines\x85here", "so so"),
    ("映画 ужасно", "bad"),
    ("", "good"),
]
COLUMNS = Columns("text", "label")


def table(rows=ROWS, header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def json_lines(rows=ROWS, keys=("text", "label")):
    return "".join(json.dumps(dict(zip(keys, row, strict=True)), ensure_ascii=False) + "\n" for row in rows)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def load(path):
    return load_texts(configure("data=custom", f"data.path={path}", base=[]).data)


SAME = {
    "clean.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "excel.CSV": "\ufeffsep=;\r\n" + table(delimiter=";").replace("\n", "\r\n"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "case.csv": table(header=(" Text", "LABEL ")),
    "spaces.csv": table([(f" {text} ", f" {label}  ") for text, label in ROWS]),
    "empty-rows.csv": "\n" + table([(), ROWS[0], ("", ""), *ROWS[1:], ()]),
    "title.csv": "Reviews, by text; 2024\n,\n" + table(),
    "joined.csv": table(ROWS[:2]) + table(ROWS[2:]),
    "more-columns.csv": table(
        [(n, label, text, "") for n, (text, label) in enumerate(ROWS)], ("", "label", "text", "")
    ),
    "clean.jsonl": json_lines(),
    "windows.jsonl": "\ufeff" + json_lines(keys=("Text", "Label")).replace("\n", "\r\n\r\n"),
}


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them_read_as_the_clean_one(tmp_path, name):
    assert [row[:2] for row in read_file(write(tmp_path, SAME) / name, COLUMNS)] == ROWS


def test_plain_tsv_keeps_its_quotes(tmp_path):
    write(tmp_path, {"a.tsv": 'text\tlabel\n"Jaws" bites\tgood\nso "so\tbad\n'})
    assert [row.text for row in read_file(tmp_path / "a.tsv", COLUMNS)] == ['"Jaws" bites', 'so "so']


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": "review,stars\nfine,5\n"}, r"no column 'text', only 'review', 'stars'\. Set data\.text_column"),
        ({"a.csv": "text,Text,label\na,b,c\n"}, "2 columns called 'text'"),
        ({"a.csv": 'text,label\n"a\nb",x\nfine, really,good\n'}, "line 4, has more cells"),
        ({"a.csv": "text,label\na,x\nb,\n"}, "line 3, has no label"),
        ({"a.csv": 'text,label\na,x\n"b,y\nc,z\n'}, "line 3, has a stray or unclosed quote"),
        ({"a.csv": "text,label\na,x\ncafé,y\n".encode("cp1252")}, "line 3, is not UTF-8"),
        ({"a.csv": "text,label\n" + "a" * (tables.MOST_CHARACTERS + 1) + ",x\n"}, "line 2, has a text of more than"),
        ({"a.csv": table([("a", n) for n in range(custom.MOST_CLASSES + 1)])}, "10,001 classes"),
        ({"a.csv": "text,label\n"}, "at least 2 classes"),
        ({"a.csv": table(ROWS * 10) + "Total,50\n"}, "line 62, is the only row labelled '50'"),
        ({"a.csv": "text,label\n,a\n,b\n"}, "Every text .* is empty"),
        ({"a.csv": ""}, "no column 'text'"),
        ({"a.jsonl": json_lines() + '{"text": "cut'}, "line 6, is not a JSON object"),
        ({"a.jsonl": '{"text": "a", "label": ["x"]}'}, "line 1, holds a list"),
        ({"a.parquet": b"PAR1"}, "not a whole Parquet file"),
        ({"train.csv": table(), "test.csv": table([("a", "new")])}, "line 2, has the label 'new'"),
        ({"train.csv": table(), "extra.csv": table()}, "which split .*extra.csv"),
        ({"a.xlsx": b""}, "holds no data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_gets_a_message_with_its_cause_and_row(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load(write(tmp_path, files))


def test_missing_splits_are_cut_stratified_and_lose_no_row(tmp_path):
    rows = [(f"text {n}", ["10", "2", "2.0", "Pos", "pos ", "pos"][n % 6]) for n in range(300)]
    texts = load(write(tmp_path, {"a.csv": table(rows)}) / "a.csv")
    assert texts.labels == ["2", "10", "pos"]
    assert sorted(text for split in texts.splits.values() for text in split["text"]) == sorted(text for text, _ in rows)
    assert [list(texts.splits["test"]["label"]).count(number) for number in range(3)] == [10, 5, 15]


def test_a_folder_of_splits_in_several_formats(tmp_path):
    write(tmp_path, {"Train.csv": table(), "dev.jsonl": json_lines(ROWS[:2]), "README.txt": "about", ".DS_Store": "x"})
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["so so", "good"]))
    datasets.Dataset.from_dict({"text": ["a"], "label": [0]}, features).to_parquet(tmp_path / "test-00000.parquet")
    texts = load(tmp_path)
    labels = {name: [texts.labels[number] for number in split["label"]] for name, split in texts.splits.items()}
    assert labels == {"train": [label for _, label in ROWS], "val": ["good", "bad"], "test": ["so so"]}


@pytest.mark.parametrize("splits", [[""], ["train/", "test/"]])
def test_a_folder_per_class(tmp_path, splits):
    files = {
        f"{split}{label}/{n}.txt": f"{label} {n}" for split in splits for label in ("cats", "test") for n in range(10)
    }
    texts = load(write(tmp_path, files))
    rows = [row for split in texts.splits.values() for row in split]
    assert len(rows) == len(files) and all(row["text"].startswith(texts.labels[row["label"]]) for row in rows)


def test_a_name_on_the_hub():
    rows = datasets.Dataset.from_dict({"text": list("abcdef"), "label": [0, 1] * 3}).class_encode_column("label")
    with patch.object(datasets, "load_dataset", return_value={"train": rows, "validation": rows}) as load_dataset:
        texts = load("someone/reviews")
    load_dataset.assert_called_with("someone/reviews")
    assert {name: len(split) for name, split in texts.splits.items()} == {"train": 4, "val": 6, "test": 2}
