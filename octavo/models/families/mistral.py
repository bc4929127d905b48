"""Mistral, a Llama with sliding window attention, and Mixtral, its mixture of experts."""

from octavo.models.config import ExpertNames, MlpNames
from octavo.models.families.llama import Llama
from octavo.models.hf_config.values import HfConfig

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}


class Mistral(Llama):
    """Mistral. Every layer has the window, unless `layer_types` says otherwise."""

    defaults = _DEFAULTS | {"sliding_window": 4096}
    supported_keys = ()

    def has_window(self, hf: HfConfig, index: int) -> bool:
        return hf.is_sliding(index, default=True)


class Mixtral(Llama):
    """Mixtral. Every layer has experts, and the window if config.json gives one."""

    defaults = _DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
    defaults |= {"num_experts": 8, "num_experts_per_tok": 2}
    supported_keys = ()
    expert_count_keys = "num_experts", "num_local_experts"
    expert_names = ExpertNames(MlpNames("block_sparse_moe", "w1", "w3", "w2"))

    def has_window(self, hf: HfConfig, index: int) -> bool:
        return True

    def has_experts(self, hf: HfConfig, index: int) -> bool:
        return True
