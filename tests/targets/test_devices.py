"""Choosing a device."""

import pytest


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["torch.add", "--device", "cdua"], "Did you mean 'cuda'"),
        (["torch.add", "--device", "cuda:x"], "must look like"),
        (["npu.*"], "torch_npu is not installed"),
        (["pallas.tpu_add", "--compile-for", "v9"], "Valid: v3, v4"),
        (["pallas.tpu_add", "--compile-for", "v4"], "[libtpu] extra"),
    ],
)
def test_a_device_that_cannot_be_had_is_refused(project, arguments, phrase):
    project.cli("run", *arguments).assert_refused(phrase)
