"""The options of `tilefuzz.smoke`. Every run of pytest loads this, so it imports nothing of ours."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

# `smoke` is called while a test file is imported, when pytest offers no other way to its configuration.
CONFIGS: list["pytest.Config"] = []
COLLECTED: list["pytest.Config"] = []  # those whose tests are running


def pytest_addoption(parser: "pytest.Parser") -> None:
    add = parser.getgroup("tilefuzz", "smoke tests of kernels").addoption
    add("--tilefuzz-cases", metavar="N", type=int, help="Cases for each target, whatever its test asks for.")
    add("--tilefuzz-time", metavar="T", help="Time for each target, such as 90 or 10m. Alone it lifts the case limit.")
    add("--tilefuzz-seed", metavar="N", type=int, help="The same seed gives the same cases. Default: 0.")
    add("--tilefuzz-device", metavar="D", help="cpu, cuda, npu or tpu, with :N for one of several. Default: the best.")
    add("--tilefuzz-timeout", metavar="T", help="A kernel call that takes longer is a hang. Default: 30s.")
    add("--tilefuzz-corpus", metavar="DIR", help="Where findings lie. Default: tilefuzz-corpus in the rootdir.")
    add("--tilefuzz-require-device", action="store_true", default=None, help="Fail, not skip, if a target cannot run.")
    add("--tilefuzz-strict", action="store_true", default=None, help="Fail, not skip, if a target is inconclusive.")


def pytest_configure(config: "pytest.Config") -> None:
    CONFIGS.append(config)


def pytest_collection_finish(session: "pytest.Session") -> None:
    COLLECTED.append(session.config)


def pytest_unconfigure(config: "pytest.Config") -> None:
    CONFIGS.remove(config)
