"""Turns what a client asks for into the requests that an engine takes."""

from octavo.config.served_model import ServedModel
from octavo.config.settings import Settings
from octavo.engine.types import EmbeddingSpan, Request, RoutingHints
from octavo.frontend.choice import Choice
from octavo.frontend.request_state import RequestState
from octavo.frontend.request_stats import RequestStats
from octavo.frontend.sampling_defaults import SamplingDefaults
from octavo.frontend.types import Generation, GenerationRequest
from octavo.tokenizer.types import Encoded, EncodeJob, Prompt

Spans = tuple[EmbeddingSpan, ...]


class InputProcessor:
    """Says what to tokenise, and builds a request's state from the tokenizer's answer."""

    def __init__(self, model: ServedModel, settings: Settings) -> None:
        self._model_name, self._shares_cache = model.name, settings.share_prefix_cache
        self._defaults = SamplingDefaults(model, settings)

    def encode_job(self, request: GenerationRequest, prompt: Prompt) -> EncodeJob:
        """Returns the tokenizer's job. `prompt` is the request's, with its images laid out."""
        options = request.structured_output, request.echo, request.add_special_tokens
        return EncodeJob(prompt, *options, bad_words=request.bad_words)

    def process(
        self,
        requests: list[GenerationRequest],
        prompts: list[Encoded],
        spans: list[Spans],
        streamed: bool,
        route: RoutingHints | None,
        adapter: str | None,
        stats: RequestStats,
    ) -> RequestState:
        """Returns the state of a new request, with `n` choices for each of its prompts."""
        prompt_ids = [encoded.ids for encoded in prompts]
        generation = Generation(requests, prompt_ids, adapter or self._model_name, streamed)
        state = RequestState(generation, stats, adapter)
        route, caller = route or RoutingHints(), stats.caller
        # Only an admin may go ahead of the default priority, or one tenant could starve the rest.
        if route.prefill_priority and not caller.is_admin:
            route = route._replace(prefill_priority=max(route.prefill_priority, 0))
        for request, encoded, own_spans in zip(requests, prompts, spans, strict=True):
            if encoded.echo:
                generation.count_unread(request.n * len(encoded.ids))
            stops = self._defaults.default_stops(request)
            for sampling in self._defaults.apply(request, encoded):
                index = len(state.choices)
                state.choices[index] = Choice(index, request, encoded, stops)
                engine_request = Request(
                    state.sequence_id(index),
                    encoded.ids,
                    sampling,
                    request.priority if caller.is_admin else max(request.priority, 0),
                    encoded.grammar,
                    route=route,
                    adapter=adapter,
                    group=state.id,
                    tenant=caller.tenant,
                    cache_salt=self.cache_salt(request.cache_salt, caller.tenant),
                    spans=own_spans,
                )
                state.engine_requests.append(engine_request)
        generation.sampling = state.engine_requests[0].sampling
        stats.on_tokenized(generation, len(state.choices))
        return state

    def cache_salt(self, given: str, tenant: str) -> str:
        """Keeps each tenant's caches apart, unless the server is set to share them."""
        owner = "" if self._shares_cache else tenant
        return f"{owner}:{given}" if owner or given else ""
