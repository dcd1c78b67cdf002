"""The public API is as recorded, so that no change to it goes unseen."""

from tools import record_api


def test_the_public_api_is_as_recorded():
    assert list(record_api.lines()) == record_api.FILE.read_text().splitlines()
