"""The remote methods that an ingress calls for every request, with the types of their messages."""

from typing import Any, NamedTuple

from octavo.config.model_version import ModelVersion
from octavo.engine.types import Ack, Output
from octavo.models.vision.types import ImageEmbeddings, ImageJob, ImageLayout
from octavo.rpc.codec import Differences, Method
from octavo.tokenizer.detokenizer import Decoded, DecodeJob


class Submission(NamedTuple):
    """The sequences of one request, on their way to a generator."""

    ingress: str
    required: dict[str, str]  # what the generator's metadata must hold
    requests: Differences  # of `Request`s
    version: ModelVersion | None = None  # once the model has changed at run time


_ACK_OR_OUTPUTS: Any = Ack | list[Output]

# The model's fingerprint and its `EncodeJob`s, answered by one `Encoded` for each.
ENCODE = Method("encode", tuple[str, Differences], Differences)
GENERATE: Method[Submission, Ack | list[Output]] = Method("generate", Submission, _ACK_OR_OUTPUTS)
ABORT = Method("abort", list[str], type(None))
# The hash of the model's vocabulary, and the jobs.
DECODE = Method("decode", tuple[str, list[DecodeJob]], list[Decoded])
LAY_OUT_IMAGE = Method("lay_out_image", ImageJob, ImageLayout)
EMBED_IMAGE = Method("embed_image", ImageJob, ImageEmbeddings)
