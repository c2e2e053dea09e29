import pytest
from hypothesis import HealthCheck, settings

from helpers import Project

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
