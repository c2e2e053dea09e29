"""The tests of `make test-gpu`. They have never run on a GPU, so expect to mend some on the first one."""

import os

import pytest

from helpers import ENVIRONMENT
from tilefuzz.targets.machine import has_gpu


@pytest.fixture(autouse=True)
def needs_a_gpu():
    if not has_gpu():
        pytest.skip("this machine has no GPU")


@pytest.fixture
def on_gpu(project, request):
    """Runs a command on the GPU and prints its output, which goes to the log whether or not the test passes."""
    folder = request.path.parent

    def command(*arguments):
        path = os.pathsep.join([str(folder), ENVIRONMENT.get("PYTHONPATH", "")])
        result = project.cli(*arguments, "--device", "cuda", env=ENVIRONMENT | {"PYTHONPATH": path})
        print("$ tilefuzz", *arguments, f"\n{result.out}{result.err}")
        return result

    return command
