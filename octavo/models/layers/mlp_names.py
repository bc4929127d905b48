"""The names that a checkpoint gives to the tensors of an MLP or of a mixture of experts."""

from typing import NamedTuple


class MlpNames(NamedTuple):
    """The names of a gated MLP's module and of its three projections.

    Where `gate` and `up` are one name, that tensor holds the gate's rows and then the up's.
    """

    module: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


class ExpertNames(NamedTuple):
    """The names of an MoE's experts, its router, and its shared expert with that one's gate."""

    each: MlpNames = MlpNames()
    router: str = "gate"
    shared: MlpNames = MlpNames("mlp.shared_expert")
    shared_gate: str | None = "shared_expert_gate"
    stacked: bool = False  # whether one tensor holds a projection of all experts
