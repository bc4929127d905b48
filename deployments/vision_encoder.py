"""The vision encoder deployment: images in, embeddings out."""

from deployments.handles.methods import EMBED_IMAGE, LAY_OUT_IMAGE
from deployments.rpc_replica import RpcReplica
from octavo import machine
from octavo.models.vision.config import VisionConfig

_TARGET_IMAGES = 2  # at a fully loaded replica: one in the tower, and one that waits
_MIN_LOAD_IN_USE = 0.01  # above zero, so that a replica in use is not scaled away


class VisionEncoder(RpcReplica):
    """Runs one model's vision tower, apart from its generators, so that no stream waits for it.

    It holds only a cache, so any replica can take any call.
    """

    def __init__(self, config: VisionConfig, model_key: str, on_gpu: bool) -> None:
        """Callers look for `model_key`, since in a redeploy a replica may have another model."""
        super().__init__()
        # Imported here, because the process that builds the graph has no use for torch.
        from octavo.engine.startup.resolution import require_gpu
        from octavo.replica.image_encoder import ImageEncoder

        if on_gpu:
            require_gpu()
        self._encoder = ImageEncoder(config, "cuda" if on_gpu else "cpu", machine.usable_cores())
        machine.return_freed_memory()
        machine.prepare_threads()
        self.metadata, self._reported = {model_key: True}, 0
        self.rpc.unary(LAY_OUT_IMAGE, self._encoder.layout)
        self.rpc.unary(EMBED_IMAGE, self._encoder.embed)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve's hook: reports the images that wait (see autoscaling.py)."""
        floor = _MIN_LOAD_IN_USE if self._encoder.asked > self._reported else 0.0
        self._reported = self._encoder.asked
        return {"images": max(self._encoder.waiting / _TARGET_IMAGES, floor)}
