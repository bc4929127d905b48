"""`LLM`: generation, chat and weight updates as blocking calls, with vLLM's signatures."""

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from tqdm.auto import tqdm

from octavo.config.model_version import HashedFolder
from octavo.errors import RequestError, invalid_field
from octavo.frontend.types import GenerationRequest
from octavo.library.adapter_cache import AdapterCache
from octavo.library.inputs import Messages, Params, Prompt, chat_request, completion_request
from octavo.library.local_model import Job, LocalModel, local_settings
from octavo.library.outputs import RequestOutput
from octavo.library.params import LoRARequest
from octavo.models.loader.source import DEFAULT_MODEL
from octavo.models.loader.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
Adapters = LoRARequest | str | Sequence[LoRARequest | str | None] | None
Folder = str | os.PathLike[str]


class LLM:
    """A model in this process. `settings` are those of the server, such as `max_model_len`.

    A bad setting or model raises `StartupError`, and a bad prompt or update `RequestError`. Calls
    from several threads take turns.
    """

    def __init__(
        self, model: Folder = DEFAULT_MODEL, *, enable_sleep_mode: bool = True, **settings: Any
    ) -> None:
        """`enable_sleep_mode` is accepted for vLLM compatibility. `sleep` always works."""
        given = local_settings({"model": model} | settings)
        if settings.get("enable_lora") and "max_loras" not in settings:
            given = given.model_copy(update={"max_loras": len(given.lora_modules) + 1})
        self._local = LocalModel(given)
        self._adapters = AdapterCache(self._local)
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, self._local.close)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params | Sequence[Params] = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Completes each prompt, which is text or token ids, and returns the answers in order.

        `sampling_params` and `lora_request` are one for all prompts, or a list with one for each.
        """
        is_one = isinstance(prompts, str | Mapping) or (
            len(prompts) and isinstance(prompts[0], int)
        )
        each = cast(list[Prompt], [prompts] if is_one else list(prompts))
        return self._run(completion_request, each, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params | Sequence[Params] = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """As `generate`, for a conversation in OpenAI's form or a list of them."""

        def translate(conversation: Messages, params: Params) -> GenerationRequest:
            return chat_request(
                conversation,
                params,
                tools=tools,
                tool_choice=tool_choice,
                chat_template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )

        is_one = len(messages) and isinstance(messages[0], Mapping | str)
        each = cast(list[Messages], [messages] if is_one else list(messages))
        return self._run(translate, each, sampling_params, lora_request, use_tqdm)

    def update_weights(
        self, weights: "Folder | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]"
    ) -> str:
        """Replaces all weights, from a folder or from tensors under their names in transformers.

        They are quantised as at the start. Returns the new `system_fingerprint`. If it raises a
        `RequestError`, the old weights are untouched.
        """
        local = self._local
        with self._turn():
            local.updates.require_text_model()
            if isinstance(weights, str | os.PathLike):
                folder = str(Path(weights).expanduser().absolute())
                files = HashedFolder(folder, local.run(local.stages.stage(folder, None)))
            else:
                updater = local.stages.replica.updater
                files = HashedFolder("", local.run(updater.stage_tensors(_by_name(weights))))
            return local.run_to_end(local.updates.commit_weights(files))

    def reset_prefix_cache(self) -> bool:
        """Empties the prefix cache. `update_weights` does so itself."""
        with self._turn():
            self._local.run(self._local.stages.reset_prefix_cache())
        return True

    def sleep(self, level: int = 1) -> None:
        """Frees the device. Weights from an update wait in host memory, at any `level`."""
        with self._turn():
            self._adapters.clear()
            self._local.run_to_end(self._local.stages.stop(keep_weights=True))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Loads the engine again, with the weights that it had, whatever the `tags`."""
        stages = self._local.stages
        with self._turn():
            if self._finalizer.alive and not stages.is_running:
                self._local.run_to_end(stages.start(*stages.load()))

    def get_tokenizer(self) -> Any:
        """Returns a new copy of the model's tokenizer, as transformers loads it."""
        source = self._local.model.source
        return load_tokenizer(source.folder(), source.trust_remote_code)

    def close(self) -> None:
        """Frees the model for good. So does deleting the last reference to it."""
        with self._turn():
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Waits for other threads' calls, and for a change that Ctrl-C has left running."""
        with self._lock:
            self._local.wait_for_unfinished()
            yield

    def _run(
        self,
        translate: Callable[[T, Params], GenerationRequest],
        prompts: list[T],
        params: Params | Sequence[Params],
        adapters: Adapters,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        """Checks every prompt first, so that a bad one costs none of the others' work."""
        local, count = self._local, len(prompts)
        each_params = _one_each("sampling_params", params, count)
        each_adapter = [
            LoRARequest(each) if isinstance(each, str) else each
            for each in _one_each("lora_request", adapters, count)
        ]
        requests: list[GenerationRequest] = []

        async def check_all() -> None:
            for index, (prompt, own) in enumerate(zip(prompts, each_params, strict=True)):
                try:
                    requests.append(local.seeded(translate(prompt, own)))
                    await local.check(requests[-1])
                    await asyncio.sleep(0)  # lets Ctrl-C in
                except RequestError as error:
                    raise _of_prompt(index, count, error) from None

        results: dict[int, RequestOutput] = {}

        def on_done(index: int, result: RequestOutput | RequestError) -> None:
            if isinstance(result, RequestError):
                raise _of_prompt(index, count, result)
            results[index] = result
            bar.update()

        with self._turn():
            local.run(check_all())
            names = [each.lora_name if each else None for each in each_adapter]
            with tqdm(total=count, desc="Generating", unit="prompt", disable=not use_tqdm) as bar:
                for indices in self._adapters.rounds(each_adapter):
                    jobs = [Job(index, requests[index], names[index]) for index in indices]
                    local.run(local.answer(jobs, on_done))
        return [results[index] for index in range(count)]


def _by_name(weights: Any) -> "dict[str, Tensor]":
    try:
        return dict(weights)
    except (TypeError, ValueError):
        raise invalid_field("weights", "give a folder, or a model's named_parameters()") from None


def _one_each(name: str, given: Any, count: int) -> list[Any]:
    """Returns a value for each prompt, from one value or a list of them."""
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise invalid_field(name, f"there are {len(given)}, for {count} prompts")
    return list(given)


def _of_prompt(index: int, count: int, error: RequestError) -> RequestError:
    return replace(error, message=f"prompt {index}: {error.message}") if count > 1 else error
