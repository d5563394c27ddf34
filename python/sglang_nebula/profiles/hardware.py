"""GPUs, by their makers' data sheets."""

import re
from typing import NamedTuple

from sglang_nebula.profiles.format import Interconnect, PairProfile

# A collective is assumed to reach 44% of NVLink's one-way rate, and a quarter of that of PCIe 4.0 with 16 lanes.
_NVLINK_3, _NVLINK_4, _NVLINK_5 = (Interconnect(gb_per_s, 10) for gb_per_s in (133, 200, 400))
_PCIE_4 = Interconnect(8, 20)
INTERCONNECTS = {"nvlink": _NVLINK_4, "pcie": _PCIE_4}


class DataSheet(NamedTuple):
    name: str
    memory_gb: float
    memory_gb_per_s: float
    tflops: float  # dense, in 16 bits
    link_gb_per_s: float  # to the host, each way
    interconnect: Interconnect = _PCIE_4


DATA_SHEETS = {
    "b200": DataSheet("B200 SXM", 180, 7700, 2250, 64, _NVLINK_5),
    "h200": DataSheet("H200 SXM", 141, 4800, 989, 64, _NVLINK_4),
    "h100": DataSheet("H100 SXM", 80, 3350, 989, 64, _NVLINK_4),
    "a100": DataSheet("A100 80GB SXM", 80, 2039, 312, 32, _NVLINK_3),
    "l40s": DataSheet("L40S", 48, 864, 362, 32),
    "rtx4090": DataSheet("RTX 4090", 24, 1008, 165, 32),
    "a10": DataSheet("A10", 24, 600, 125, 32),
    "l4": DataSheet("L4", 24, 300, 121, 32),
}


def card_in(hardware: str) -> str | None:
    """The key of the data sheet for a name such as "NVIDIA H100 80GB HBM3"."""
    words = re.findall(r"[a-z0-9]+", hardware.lower().replace("rtx ", "rtx"))
    return next((word for word in words if word in DATA_SHEETS), None)


def interconnect_for(hardware: str) -> Interconnect:
    card = card_in(hardware)
    return DATA_SHEETS[card].interconnect if card and "pcie" not in hardware.lower() else _PCIE_4


def interconnect_of(pair: PairProfile, name: str | None = None) -> Interconnect:
    return INTERCONNECTS[name] if name else pair.interconnect or interconnect_for(pair.hardware)
