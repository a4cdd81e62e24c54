import contextlib
from pathlib import Path

import pytest
from conftest import ROOT, class_labels
from hypothesis import example, given
from hypothesis import strategies as st

from converter_tests import sources, targets
from converter_tests.core import syntax
from converter_tests.core.case import ModelRef
from converter_tests.core.errors import UsageError
from converter_tests.core.files import folder_name, read_text
from converter_tests.core.model_settings import Criteria
from converter_tests.run.blacklist import find, load_blacklist
from converter_tests.run.settings import is_ci, load_settings

SAVED = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "no-break spaces": lambda text: text.replace(": ", ":\u00a0").replace("= ", "=\u00a0").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
}
as_saved = pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)


def model(name):
    return ModelRef(f"torchvision/{name}", sources.TORCHVISION, name)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5).map(tuple))
def test_a_shape_reads_the_same_however_it_is_typed(shape):
    for text in ("x".join(map(str, shape)), ",".join(map(str, shape)), str(shape), str(list(shape))):
        assert syntax.parse_shape(text).sizes == shape


@pytest.mark.parametrize(
    "text", ["", "1x", "1x0", "1x-3", "3.5", "(1, 2", "99999x99999", "1x2:float8", "x".join("1" * 9)]
)
def test_bad_shapes(text):
    with pytest.raises(UsageError):
        syntax.parse_shape(text)


scalars = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.text("abc1 ,=:[]", min_size=1)


@given(scalars | st.lists(scalars, max_size=3).map(tuple))
def test_option_values_survive_a_label(value):
    assert syntax.parse_options(f"a={syntax.format_value(value)},b=1") == {"a": value, "b": 1}


@given(st.text("ab1x=,:[]()'\" .-", max_size=20))
def test_parsers_refuse_but_never_crash(text):
    for parse in (
        syntax.parse_shape,
        syntax.parse_options,
        syntax.parse_arguments,
        lambda t: targets.resolve(f"onnx:{t}"),
    ):
        with contextlib.suppress(UsageError):
            assert parse(text) is not None


@given(st.lists(st.text(max_size=90), min_size=2, max_size=2, unique=True))
def test_folder_names_are_distinct_and_stay_inside(texts):
    names = [folder_name(text) for text in texts]
    assert names[0].lower() != names[1].lower()
    assert not any("/" in name or name.startswith(".") or not name for name in names)


@pytest.mark.parametrize("text", ["(__import__('os'))", "(1)(2)", "(**{})", "(" * 50 + ")" * 50])
def test_constructor_arguments_are_only_literals(text):
    with pytest.raises(UsageError):
        syntax.parse_arguments(text)


def test_a_targets_label_is_canonical():
    assert (
        targets.resolve("LiteRT:layout=NCHW, kernels=xnnpack,runtime=litert").label
        == "litert:layout=nchw,runtime=litert"
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("onxx", "Did you mean onnx"),
        ("litert:kernel=builtin", "Did you mean kernels"),
        ("litert:layout=hwc", "one of nhwc, nchw"),
        ("litert:io=int", "needs precision=int8"),
        ("tinynn:precision=int8", "tinynn cannot do precision=int8"),
        ("onnx:dynamic=0,1", "in brackets"),
        ("onnx:opset=new", "whole number"),
        ("mine.py:Converter", "does not exist"),
    ],
)
def test_bad_targets(text, words):
    with pytest.raises(UsageError, match=words):
        targets.resolve(text)


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, False),
        ({"CI": "True"}, True),
        ({"IS_CI": "yes"}, True),
        ({"CI": "1", "IS_CI": "0"}, False),
        ({"CI": "no"}, False),
    ],
)
def test_is_ci(environ, expected):
    assert is_ci(environ) is expected


@as_saved
def test_flags_beat_variables_beat_a_models_section_beats_the_rest(save, monkeypatch):
    Path("setup.cfg").write_bytes(
        save(
            "[converter_tests]\nJobs = 1  # few\ntimeout = 10\nrtol = 1\natol = 1\n"
            "target =\n  onnx:dynamic=[0, 1]\n  litert\n"
            "[converter_tests:swin*]\nrtol = 2\natol = 2\n[converter_tests:torchvision/ssd.*]\ncompare = Rows\n"
        )
    )
    monkeypatch.setenv("CONVERTER_TESTS_TIMEOUT", "20")
    monkeypatch.setenv("CONVERTER_TESTS_ATOL", "3")
    settings = load_settings({"timeout": "30"})
    assert (settings.jobs, settings.timeout, settings.target) == (1, 30, ("onnx:dynamic=[0, 1]", "litert"))
    assert settings.for_model(Criteria, model("swin_t")) == Criteria(rtol=2, atol=3)
    assert settings.for_model(Criteria, model("ssd300")) == Criteria(rtol=1, atol=3, compare="rows")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[converter_tests]\njobz = 1", "Did you mean jobs"),
        ("[converter_tests]\nrtol = nan", "expected a number"),
        ("[converter_tests]\nshard = 0/2", "from 1 to N"),
        ("[converter_tests:vgg*]\njobs = 1", "applies to a whole run"),
        ("jobs = 1", "line: 1"),
    ],
)
def test_bad_settings(text, words):
    Path("setup.cfg").write_text(text)
    with pytest.raises(UsageError, match=words):
        load_settings()


@as_saved
def test_blacklist_entries(save):
    Path("blacklist.yaml").write_bytes(
        save(
            "- vgg1.\n- pattern: torchvision/vit.*\n  targets: [tflite]\n  reason: no attention\n"
            "- {pattern: resnet18, targets: 'litert:precision=int8', stage: Load, flaky: yes}\n"
        )
    )
    entries = load_blacklist()

    def skipped(name, target):
        return find(entries, model(name), targets.resolve(target, must_be_installed=False))

    assert skipped("vgg11", "onnx")
    assert not skipped("vgg11_bn", "onnx")
    assert skipped("vit_b_16", "tinynn").reason == skipped("vit_b_16", "litert").reason == "no attention"
    assert not skipped("vit_b_16", "onnx")
    assert skipped("resnet18", "litert:io=int,precision=int8").flaky
    assert not skipped("resnet18", "litert")


@pytest.mark.parametrize("text", ["", "\ufeff", "# nothing\n", "---\n", "[]"])
def test_an_empty_blacklist_skips_nothing(text):
    Path("blacklist.yaml").write_text(text)
    assert load_blacklist() == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("- a\n- 'b('\n", "line 2: bad regular expression"),
        ("- a\n- b: [\n", "line 3: bad YAML"),
        ("- pattern: a\n  target: [onnx]\n", "line 2: unknown key 'target'. Did you mean targets"),
        ("- pattern: a\n  targets: [onxx]\n", "line 2: unknown target"),
        ("- pattern: a\n  pattern: b\n", "line 2: pattern is given twice"),
        ("- reason: a\n", "line 1: the entry has no pattern"),
        ("a: b", "expected a list"),
        ("[" * 5000, "limit of 4"),
        ("#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_blacklist_is_refused_with_its_line(text, words):
    Path("blacklist.yaml").write_text(text)
    with pytest.raises(UsageError, match=words):
        load_blacklist()


def test_without_a_blacklist_here_ours_is_used_and_each_entry_says_why():
    entries = load_blacklist()
    assert [e.pattern for e in entries] == [e.pattern for e in load_blacklist(ROOT / "blacklist.yaml")]
    assert entries
    assert all(entry.targets and (entry.stage or entry.flaky) and len(entry.reason) > 20 for entry in entries)


IMAGES = [Path("/data/Egyptian_cat/285_a.png"), Path("/data/967/espresso-02.JPG")]


@pytest.mark.parametrize("source", ["filename", "folder"])
def test_labels_from_names(source):
    assert class_labels(source, IMAGES, 1000) == ([{285}, {967}], [])


@as_saved
@pytest.mark.parametrize(
    "text",
    [
        "285_a.png 285\nespresso-02.JPG 967\n",
        "285_a.png Egyptian cat\n967/espresso-02.jpg espresso\n",
        'My labels\n\nfile;label\n"285_a.png";"egyptian cat"\n967\\espresso-02.JPG;967.0\nother.png;0\n',
        "label,image\n285,285_a\n967,espresso-02\n",
    ],
)
def test_labels_from_a_file(text, save):
    Path("labels.csv").write_bytes(save(text))
    assert class_labels(Path("labels.csv"), IMAGES, 1000)[0] == [{285}, {967}]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("285_a.png,285\n", "no label for /data/967/espresso-02.JPG"),
        ("285_a.png,expresso\n", "line 1.*Did you mean espresso"),
        ("285_a.png,1000", "below 1000"),
    ],
)
def test_bad_labels(text, words):
    Path("labels.csv").write_text(text)
    with pytest.raises(UsageError, match=words):
        class_labels(Path("labels.csv"), IMAGES, 1000)


@given(
    st.text("ab, =#\n\u00e9\u20ac\u2013\u732b\u00c3\u00a9", max_size=40),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
@example("name,label\n\u732b.jpg,\u732b\n" * 3, "utf-8")
@example("# coding: cp1252\nout = caf\u00e9\n", "utf-8")
def test_unicode_text_is_never_taken_for_another_encoding(text, encoding):
    Path("text").write_bytes(text.encode(encoding))
    assert read_text(Path("text")) == text


@pytest.mark.parametrize(
    ("data", "end"),
    [(b"\x80", "\u20ac"), (b"\x93caf\xe9\x94", "\u201ccaf\u00e9\u201d"), (b"# \x81A\nx = 1", "\nx = 1")],
)
def test_other_bytes_read_as_windows_1252_and_never_stop_the_rest(data, end):
    Path("text").write_bytes(data)
    assert read_text(Path("text")).endswith(end)
