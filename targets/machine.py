"""Which accelerators this machine has, read from /dev and /sys so that no driver is loaded."""

import os
import re
from pathlib import Path

ROOT = Path("/")
_GOOGLE_PCI_VENDOR = "0x1ae0"


def has_gpu() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    return not hidden and any((ROOT / "dev" / node).exists() for node in ("nvidiactl", "kfd", "dxg"))


def has_tpu() -> bool:
    return tpu_chips() > 0


def tpu_chips() -> int:
    """Returns the number of TPU chips. One chip of a TPU 7x is two PCI functions, each with its own VFIO group."""
    if nodes := list(ROOT.glob("dev/accel[0-9]*")):
        return len(nodes) if any(map(_is_googles, ROOT.glob("sys/bus/pci/devices/*"))) else 0
    groups = [group.name for group in ROOT.glob("dev/vfio/[0-9]*")]
    functions = [function for group in groups for function in ROOT.glob(f"sys/kernel/iommu_groups/{group}/devices/*")]
    return len({function.name.partition(".")[0] for function in functions if _is_googles(function)})


def _is_googles(pci_device: Path) -> bool:
    vendor = pci_device / "vendor"
    return vendor.is_file() and vendor.read_text().strip() == _GOOGLE_PCI_VENDOR


def gpus() -> int:
    """Returns the number of NVIDIA's GPUs, or else of AMD's."""
    return len(list(ROOT.glob("dev/nvidia[0-9]*"))) or amd_gpus()


def amd_gpus() -> int:
    """Returns the number of ROCm's nodes that are GPUs, and whose render node this process has been given."""
    nodes = (node.read_text() for node in ROOT.glob("sys/class/kfd/kfd/topology/nodes/*/properties") if _can_read(node))
    minors = (re.search(r"^drm_render_minor ([1-9]\d*)", properties, re.MULTILINE) for properties in nodes)
    return sum((ROOT / f"dev/dri/renderD{minor[1]}").exists() for minor in minors if minor)


def _can_read(path: Path) -> bool:
    try:
        path.read_bytes()
    except OSError:  # a container is refused the nodes of GPUs that are not its own
        return False
    return True


def npus() -> int:
    return len(list(ROOT.glob("dev/davinci[0-9]*")))
