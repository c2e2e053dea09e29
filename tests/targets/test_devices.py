"""Choosing a device."""

import subprocess
import sys

import pytest

from helpers import ENVIRONMENT
from tilefuzz.core.precision import gpu_profile
from tilefuzz.targets import machine
from tilefuzz.targets.devices import Device, accelerators


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["torch.add", "--device", "cdua"], "Did you mean 'cuda'"),
        (["torch.add", "--device", "cuda:x"], "must look like"),
        (["npu.*"], "torch_npu is not installed"),
        (["pallas.tpu_add", "--compile-for", "v9"], "Valid: v3, v4"),
        (["triton.paged_attention", "--compile-for", "sm91"], "Did you mean 'sm90'"),
        (["pallas.tpu_add", "--compile-for", "v4"], "[libtpu] extra"),
    ],
)
def test_a_device_that_cannot_be_had_is_refused(project, arguments, phrase):
    project.cli("run", *arguments).assert_refused(phrase)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Makes a machine that has only the given files under /dev and /sys."""
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    for name in ("TPU_VISIBLE_CHIPS", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def make(contents):
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return make


@pytest.mark.parametrize("functions", [1, 2], ids=["v6e", "7x"])
def test_a_tpu_chip_counts_once_however_many_vfio_groups_it_has(files, functions):
    addresses = [f"0000:00:0{chip}.{function}" for chip in range(4) for function in range(functions)]
    for group, (address, vendor) in enumerate([*((address, "0x1ae0") for address in addresses), ("0:9.0", "0x15b3")]):
        files({f"dev/vfio/{group}": "", f"sys/kernel/iommu_groups/{group}/devices/{address}/vendor": f"{vendor}\n"})
    assert [pin.name for pin in accelerators(["tpu"])] == ["0", "1", "2", "3"]


def test_a_lone_job_on_a_tpu_does_not_wait_for_the_other_hosts_of_its_slice(files, monkeypatch):
    monkeypatch.setenv("TPU_HOST_BOUNDS", "2,2,1")
    assert Device().environment()["TPU_HOST_BOUNDS"] == "2,2,1"
    files({"dev/accel0": "", "sys/bus/pci/devices/0000:00:04.0/vendor": "0x1ae0"})
    assert Device().environment()["TPU_HOST_BOUNDS"] == Device().environment()["TPU_PROCESS_BOUNDS"] == "1,1,1"


def test_each_of_amds_gpus_gets_a_job(files, monkeypatch):
    for node, minor in enumerate([0, 128, 129, 130]):  # a CPU, two GPUs, and one that is another container's
        files({f"sys/class/kfd/kfd/topology/nodes/{node}/properties": f"simd_count 4\ndrm_render_minor {minor}\n"})
    files({"dev/kfd": "", "dev/dri/renderD128": "", "dev/dri/renderD129": ""})
    assert [pin.environment() for pin in accelerators(["cuda"])] == [{"CUDA_VISIBLE_DEVICES": name} for name in "01"]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert [pin.environment() for pin in accelerators(["cuda"])] == [{"HIP_VISIBLE_DEVICES": "1"}]


def test_a_gpus_profile_follows_its_architecture():
    wanted = {
        "sm80": "cuda_wide_sums_tf32", "sm89": "cuda_tf32", "sm90": "cuda_tf32", "sm100": "cuda_wide_sums_tf32",
        "gfx90a:sramecc+:xnack-": "rocm_mi200", "gfx942": "rocm",
    }  # fmt: skip
    assert {name: gpu_profile(name, has_tf32=True) for name in wanted} == wanted


def test_a_gpus_libraries_sum_in_float32_unless_the_user_chose_tf32():
    script = """if True:
        import torch
        from tilefuzz.targets.frameworks.torch import keep_library_sums_in_float32

        matmul = torch.backends.cuda.matmul
        for matmul.fp32_precision in ("tf32", "ieee"):
            keep_library_sums_in_float32()
            narrow = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction
            print(any(narrow), torch.backends.cudnn.allow_tf32)
        """
    printed = subprocess.check_output([sys.executable, "-c", script], env=ENVIRONMENT, text=True)
    assert printed.splitlines() == ["False True", "False False"]


def test_a_run_works_on_a_file_system_without_locks(project):
    (project.folder / "no_locks.c").write_text("""
        #define _GNU_SOURCE
        #include <errno.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int flock(int file, int operation) { errno = ENOSYS; return -1; }
        int fcntl64(int file, int command, long argument) {
            if (command >= 5 && command <= 7) { errno = ENOSYS; return -1; }  /* F_GETLK, F_SETLK and F_SETLKW */
            return syscall(SYS_fcntl, file, command, argument);
        }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "no_locks.c", "-o", "no_locks.so"], cwd=project.folder, check=True)
    without_locks = ENVIRONMENT | {"LD_PRELOAD": str(project.folder / "no_locks.so")}
    project.softmax("if cols > 3: y[:, -1] = 0")
    assert project.run(cases=20, env=without_locks).finding["case"]["cols"] == 4
    assert project.cli("status", env=without_locks).status == 0
