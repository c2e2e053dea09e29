"""The tutorials work as pasted. The one for Ascend is in test_pypto.py."""

import pytest

from tutorials import follow


@pytest.mark.parametrize(
    ("page", "last_words"), [("tutorial", " passed"), ("tutorial-pallas", "ok add"), ("from-pytest", " passed")]
)
def test_a_page_works_as_pasted(tmp_path, page, last_words):
    assert last_words in follow(f"{page}.md", tmp_path)[-1]
