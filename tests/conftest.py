import gc

import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from helpers import Project
from tilefuzz.targets.worker.allocator import keep_freed_memory

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
threadpool_limits(1)  # there is a test process on every core
# These make the fuzzer quicker, and its command does the same.
keep_freed_memory()
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()  # or else every full collection would go through all of torch and jax


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
