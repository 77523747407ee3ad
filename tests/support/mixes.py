"""A *mix* is a choice among the features that a job can use together, drawn from a seed."""

from typing import NamedTuple

VANS = {
    "tcp": {},
    "fabric-tcp": {"DMLC_ENABLE_RDMA": "fabric", "FI_PROVIDER": "tcp;ofi_rxm"},
    "fabric-shm": {"DMLC_ENABLE_RDMA": "fabric", "FI_PROVIDER": "shm"},
}
# The arguments of `Compression`'s constructors. The last two keep a state from step to step.
COMPRESSORS = {
    "none": None,
    "fp16": None,
    "onebit": {"ef": False},
    "dithering": {"k": 4},
    "topk": {"k": 0.25, "momentum": 0.5},
    "randomk": {"k": 0.9, "seed": 7},
}


class Mix(NamedTuple):
    """The defaults turn on everything that a NumPy script can have."""

    encrypts: bool = True
    lossless: str = "on"
    compressor: str = "topk"
    has_table: bool = True
    staleness: int = 0
    stores_commits: bool = True
    # With a value of BYTEPS_LOCAL_STAGE, the script is PyTorch's. "nccl" is the strict stand-in.
    local_stage: str | None = None

    @property
    def variables(self):
        return {
            "BYTEPS_ENCRYPT": None if self.encrypts else 0,
            "BYTEPS_LOSSLESS": self.lossless,
            "BYTEPS_LOCAL_STAGE": self.local_stage,
        }


def draw(chance, torch_share):
    """Draws each feature by itself. About `torch_share` of the mixes are for PyTorch."""
    local_stage = chance.choice(["off", "gloo", "gloo", "nccl", "nccl"])
    return Mix(
        encrypts=chance.random() < 0.7,
        lossless=chance.choice(["on", "on", "auto", "off"]),
        compressor=chance.choice([*COMPRESSORS, "topk"]),
        has_table=chance.random() < 0.7,
        staleness=chance.choice([0, 0, 2]),
        stores_commits=chance.random() < 0.3,
        local_stage=local_stage if chance.random() < torch_share else None,
    )
