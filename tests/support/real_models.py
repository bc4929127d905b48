"""The published models that tests use. `python -m tests.support.real_models` downloads them."""

from octavo.config.served_model import resolve_pooling
from octavo.config.settings import Settings

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

if __name__ == "__main__":
    for settings in Settings(), Settings(model=SMOLVLM):
        settings.source.pinned().weight_files()
    for config in resolve_pooling(Settings(embedding_model=MINILM, rerank_model=MS_MARCO)):
        config.weight_files()
