"""Translates /rerank, as Cohere's and Jina's clients call it, and vLLM's /score."""

import time
import uuid
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BeforeValidator, Field, StrictInt

from octavo.api.body import UNNAMED, Schema
from octavo.api.protocols.common.field_types import JsonObject, NonNegative, Positive
from octavo.api.protocols.common.vendor_fields import never
from octavo.api.protocols.openai.embeddings import MAX_INPUT_LENGTH, MAX_INPUTS
from octavo.errors import invalid_field
from octavo.frontend.rerank import Scored, ScoreRequest
from octavo.models.pooling.inputs import Pair
from octavo.tokenizer.types import Json

_MAX_CHARACTERS = 1 << 24  # of all pairs together, with the query counted in each


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Text = Annotated[str, Field(max_length=MAX_INPUT_LENGTH)]
_TextList = Annotated[list[_Text], Field(max_length=MAX_INPUTS, fail_fast=True)]
_Texts = Annotated[_TextList, BeforeValidator(_as_list, _Text | _TextList)]
_Document = Annotated[str, UNNAMED] | JsonObject


class PairFields(Schema):
    """The fields that /rerank and /score share."""

    ignored = frozenset({"user", "request_id", "rid", "priority", "cache_salt"})
    unsupported: ClassVar = {**never("truncation_side"), "chat_template_kwargs": ({},)}

    model: str | None = None
    instruction: _Text | None = Field(
        None, validation_alias=AliasChoices("instruction", "instruct")
    )
    max_tokens_per_doc: Positive | None = None
    truncate_prompt_tokens: Annotated[StrictInt, Field(ge=-1)] | None = None
    use_activation: bool | None = None

    def _request(self, texts: list[tuple[str, str]]) -> ScoreRequest:
        pairs = [Pair(*each, self.instruction, self.max_tokens_per_doc) for each in texts]
        if sum(pair.characters for pair in pairs) > _MAX_CHARACTERS:
            raise invalid_field("documents", f"the pairs have over {_MAX_CHARACTERS:,} characters")
        return ScoreRequest(pairs, self.truncate_prompt_tokens, self.use_activation)

    def _envelope(self, model: str, scored: Scored) -> Json:
        usage = {"prompt_tokens": scored.tokens, "total_tokens": scored.tokens}
        return {"id": uuid.uuid4().hex, "model": model, "usage": usage}


class RerankBody(PairFields):
    """The body of /rerank and /v1/rerank."""

    unsupported: ClassVar = {"max_chunks_per_doc": (1,), "return_embeddings": (False,)}

    query: _Text
    documents: Annotated[list[_Document], Field(max_length=MAX_INPUTS, fail_fast=True)]
    top_n: NonNegative = Field(0, validation_alias=AliasChoices("top_n", "top_k"))  # 0 is all
    return_documents: bool = True
    rank_fields: Annotated[list[str], Field(min_length=1, max_length=64)] = ["text"]

    def translate(self) -> ScoreRequest:
        return self._request([(self.query, self._text(i)) for i in range(len(self.documents))])

    def response(self, model: str, scored: Scored) -> Json:
        """Returns the documents by falling score. Those with equal scores keep their order."""
        ranked = sorted(enumerate(scored.scores), key=lambda each: -each[1])[: self.top_n or None]
        results: list[Json] = [{"index": index, "relevance_score": it} for index, it in ranked]
        for result in results if self.return_documents else ():
            given = self.documents[result["index"]]
            result["document"] = {"text": given} if isinstance(given, str) else given
        meta = {"tokens": {"input_tokens": scored.tokens}}
        return self._envelope(model, scored) | {"results": results, "meta": meta}

    def _text(self, index: int) -> str:
        """Returns a document's text. Of an object, that is its `rank_fields`, one to a line."""
        given, field = self.documents[index], f"documents[{index}]"
        texts = [given] if isinstance(given, str) else [given.get(key) for key in self.rank_fields]
        if not all(isinstance(text, str) for text in texts):
            raise invalid_field(field, f"it needs text under {', '.join(self.rank_fields)[:200]}")
        if len(joined := "\n".join(map(str, texts))) > MAX_INPUT_LENGTH:
            raise invalid_field(field, f"it has over {MAX_INPUT_LENGTH:,} characters")
        return joined


class RerankV2Body(RerankBody):
    """The body of /v2/rerank, whose results leave the documents out."""

    return_documents: bool = False


class ScoreBody(PairFields):
    """The body of /score: one query and many documents, or a query for each document."""

    text_1: _Texts = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: _Texts = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))

    def translate(self) -> ScoreRequest:
        queries = self.text_1 * len(self.text_2) if len(self.text_1) == 1 else self.text_1
        if len(queries) != len(self.text_2):
            raise invalid_field("text_1", "give one text, or as many as text_2 has")
        return self._request(list(zip(queries, self.text_2, strict=True)))

    def response(self, model: str, scored: Scored) -> Json:
        data = [{"index": i, "object": "score", "score": it} for i, it in enumerate(scored.scores)]
        listed = {"object": "list", "created": int(time.time()), "data": data}
        return self._envelope(model, scored) | listed
