"""Runs a reranker: a cross-encoder, or a language model that is asked for yes or no."""

import torch
import transformers
from torch import Tensor

from octavo.errors import StartupError, one_line
from octavo.models.pooling.batching import PoolingModel, load_pretrained
from octavo.models.pooling.inputs import EmbedInput
from octavo.models.pooling.pairs import PairTokenizer
from octavo.models.pooling.rerank_config import RerankConfig


class RerankModel(PoolingModel):
    """A reranker on one device. `tokenize` prepares pairs, and `embed` gives their logits."""

    def __init__(self, config: RerankConfig, device: str = "cpu") -> None:
        super().__init__(device, dimensions=1)
        self.tokenize: PairTokenizer = PairTokenizer(config)
        self._config = config
        config.weight_files()
        loader = transformers.AutoModelForSequenceClassification
        if config.is_causal:
            loader = transformers.AutoModelForCausalLM
        try:
            self._model = load_pretrained(loader, config.folder(), config.source, device)
            self._model.config.pad_token_id = self.tokenize.pad  # which finds a row's last token
            self._forward([EmbedInput([self.tokenize.pad] * min(8, config.context_length))])
        except Exception as error:  # transformers, pickle and the model's own code raise any kind
            reason = one_line(error)[:500]
            raise StartupError(f"cannot load rerank model {config.name!r}: {reason}") from error

    @torch.inference_mode()
    def _forward(self, inputs: list[EmbedInput]) -> Tensor:
        arguments = self._padded(inputs, self.tokenize.pad)
        if not self._config.is_causal:
            logits: Tensor = self._model(**arguments, return_dict=True).logits
            return logits.float().cpu()
        # Only two rows of the output layer are needed, and only at each input's last token.
        states = self._model.model(**arguments).last_hidden_state
        last: Tensor = states[range(len(inputs)), [len(each.ids) - 1 for each in inputs]].float()
        yes, no = self._model.lm_head.weight[self.tokenize.yes_and_no].float()
        return (last @ torch.sub(yes, no))[:, None].cpu()
