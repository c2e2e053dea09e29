"""One bug gives one finding, and two bugs give two."""

import pytest

from in_process import faulty_softmax, findings_of


@pytest.mark.parametrize(
    "body",
    [
        "if cols > 40: y[:, -1] = 0",
        "if rows * cols > 300: y[-1] = 0",
        "if cols % 16: y[:, -1] = 0",
        "if cols > 32 and cols % 32: y *= 1.1",
        "y = np.exp(x.astype('f4')); y /= y.sum(-1, keepdims=True)",
        "y = np.pad(softmax(x[:, :-1]), ((0, 0), (0, 1)))",
    ],
)
def test_one_bug_gives_one_finding(body):
    assert [finding.kind for finding in findings_of(faulty_softmax(body))] == ["wrong-value"]


@pytest.mark.parametrize(
    ("first", "second", "smallest"),
    [
        ("if cols % 8 == 3: y[:, -1] = 0", "if rows > 20: y[-1] = 0", [(1, 3), (21, 1)]),
        ("if cols % 7 == 3: y[:, -1] = 0", "if cols > 200: y[0] = 0", [(1, 3), (1, 201)]),
        ("if x.dtype == np.float16: y += 1", "if cols > 30: y[0] = 0", [(1, 1), (1, 31)]),
        ("if cols > 32 and cols % 32: y *= 1.1", "if cols >= 256: y[:, 200:] = 7", [(1, 33), (1, 256)]),
        ("if cols > 9: y[:, -1] = 0", "assert cols < 50", [(1, 10), (1, 50)]),
    ],
)
def test_two_bugs_give_two_findings(first, second, smallest):
    findings = findings_of(faulty_softmax(f"{first}\n{second}"), cases=250)
    assert sorted((finding.case["rows"], finding.case["cols"]) for finding in findings) == smallest
