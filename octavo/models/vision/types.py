"""The records that go into a vision encoder and come out of it."""

from typing import Literal, NamedTuple

from octavo.errors import RequestError

INVALID_IMAGE = "invalid_image"  # the code of an error that is one image's fault
VectorType = Literal["float32", "bfloat16"]


class ImageJob(NamedTuple):
    """One image to encode."""

    data: bytes  # the content of its file
    low_detail: bool
    cache_salt: str  # only jobs with the same salt share cached results


class ImageLayout(NamedTuple):
    """The tokens that stand for one image in a prompt."""

    placeholder: str  # what the chat template writes for an image
    text: str  # what replaces that. It has `token` once for each of `runs`
    token: str  # the image token, whose embedding the vision tower supplies
    runs: tuple[int, ...]  # how many image tokens stand in a row, at each of those places
    columns: int = 0  # of the grid that the tokens form, for multimodal RoPE


class ImageEmbeddings(NamedTuple):
    """What the vision tower makes of one image: a vector for each of its image tokens."""

    vectors: bytes
    dtype: VectorType
    content_hash: bytes  # of the image and the vectors


def invalid_image(reason: str) -> RequestError:
    """Makes the error for an image that cannot be read. `reason` completes "image 1 ..."."""
    return RequestError(reason, code=INVALID_IMAGE)
