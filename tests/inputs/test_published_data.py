"""Data as it is published: tables of sentences with their labels, and ImageNet's WordNet ids."""

import csv
from pathlib import Path

import pytest
from conftest import class_labels
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from converter_tests.core.errors import UsageError
from converter_tests.inputs.labels.classes import Classes, class_names
from converter_tests.inputs.labels.table import read_beside_sentences
from converter_tests.sources.sentences import read_sentences

SENTIMENT = Classes(2, ["NEGATIVE", "POSITIVE"])
TEXTS = ["a fine , warm film", "dull ; very dull", "not bad at all"]


def read(text, name="data.tsv"):
    Path(name).write_text(text.format(*TEXTS))
    labels = read_beside_sentences(Path(name), SENTIMENT)
    return list(read_sentences(Path(name)).values()), [label for (label,) in labels]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "{}\t1\n{}\t0\n{}\t1\n"),
        ("a.txt", "1\t{}\n0\t{}\n\n1\t{}"),
        ("a.tsv", "idx\tsentence\tlabel\n0\t{}\t1\n1\t{}\t0\n2\t{}\t1\n"),
        ("a.tsv", "7\t{}\t1.000e+00\n8\t{}\t0.000e+00\n9\t{}\t1.000e+00\n"),
        ("a.csv", ',review,sentiment\n0,"{}",positive\n1,{},negative\n2,{},positive\n'),
        ("a.csv", 'body,mood\n"{}",positive\n{},negative\n{},positive\n'),
        ("a.csv", 'sep=;\nFilm reviews;\n;\nText;Label\n{};1\n"{}";0\n{};1\n'),
        ("a.csv", '"text","y"\n"1","{}",1\n"2","{}",0\n"3","{}",1\n'),
    ],
)
def test_a_table_gives_its_sentences_and_their_labels(name, text):
    assert read(text, name) == (TEXTS, [1, 0, 1])


def test_a_quote_in_a_table_without_quoting_swallows_no_row():
    assert read('" so it goes\t1\nand so it ends "\t0\n') == (['" so it goes', 'and so it ends "'], [1, 0])


def test_a_pair_is_read_by_its_titles():
    assert read("label\tpremise\thypothesis\n0\t{}\t{}\n") == ([(TEXTS[0], TEXTS[1])], [0])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{}\t1\n{}\t\n{}\t1", "line 2: the sentence has no label"),
        ("{}\t1\n\t0\n{}\t1", "line 2 has no sentence"),
        ("{}\t1\n{}\t2\n", "line 2: '2' is neither"),
        ("{0}\t1\nsplit\there\t0\n{2}\t1", "line 2 has 3 cells"),
        ("{0}\t{1}\t1\n{1}\t{2}\t0\n", "could be in any of the columns 1, 2"),
        ("{}\t1\t0\n{}\t0\t0\n{}\t1\t1\n", "in doubt"),
        ("text\tfold\n{}\t1\n{}\t0\n", "in doubt"),
        ("sentence\n{}\n{}\n", "no column of labels"),
        ("id\tlabel\n1\tpositive\n2\tpositive\n", "no column of sentences"),
        ("sentence\tlabel\n", "holds no text"),
    ],
)
def test_a_table_that_is_in_doubt_is_refused(text, words):
    with pytest.raises(UsageError, match=words):
        read(text)


WORDS = st.text("abé,;|\"'#\n", min_size=1, max_size=5).map(lambda word: f"x{word}x")
ROWS = st.lists(st.tuples(st.lists(WORDS, min_size=3, max_size=5).map(" ".join), st.integers(0, 1)), min_size=3)


@settings(phases=[Phase.generate])
@given(ROWS, st.sampled_from("\t,;"), st.booleans(), st.booleans())
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator, has_titles, label_first):
    file = tmp_path_factory.mktemp("table") / "a.csv"
    with file.open("w", encoding="utf-8", newline="") as opened:
        written = [("text", "label")] * has_titles + rows
        csv.writer(opened, delimiter=separator).writerows(row[::-1] if label_first else row for row in written)
    assert list(read_sentences(file).values()) == [text for text, _ in rows]
    assert read_beside_sentences(file, SENTIMENT) == [{label} for _, label in rows]


def test_wordnet_ids_name_imagenets_classes_in_folders_and_in_files():
    ids = {"n01440764": 0, "n02012849": 134, "n03126707": 517, "n15075141": 999}  # two of them are called crane
    expected = [{index} for index in ids.values()]
    assert class_labels("folder", [Path(f"val/{name}/1.jpg") for name in ids], 1000)[0] == expected
    assert class_labels("filename", [Path(f"{name}_some_name.JPEG") for name in ids], 1000)[0] == expected


def test_a_wordnet_id_follows_its_name_among_other_classes():
    assert Classes(2, ["goldfish", "tench"]).find("n01440764") == {1}
    assert Classes(1000, class_names(None, 1000)[::-1]).find("n01440764") == {999}
    assert Classes(1000, list(map(str, range(5000, 6000)))).find("n01440764") == set()
