import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from helpers import Project

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
threadpool_limits(1)  # there is a test process on every core


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
