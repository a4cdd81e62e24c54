from pathlib import Path

import pytest

from converter_tests.core.disk_cache import DiskCache


def cache(key="1.0", file="kept/refused.json"):
    return DiskCache(Path(file), dict[str, bool], key)


def test_a_value_holds_only_for_its_key():
    assert cache().read() is None
    cache().write({"aten::fft": True})
    assert (cache().read(), cache("1.1").read()) == ({"aten::fft": True}, None)


@pytest.mark.parametrize("text", ["", "[]", '{"key": "1.0"', '{"key": "1.0"}', '{"key": "1.0", "value": {"a": "b"}}'])
def test_a_damaged_file_holds_nothing(text):
    Path("refused.json").write_text(text)
    assert cache(file="refused.json").read() is None


def test_a_place_that_cannot_be_written_is_no_error():
    Path("kept").write_text("a file, where the folder should be")
    cache().write({"aten::fft": True})
    assert cache().read() is None
