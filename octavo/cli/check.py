"""`octavo check`: says how a model would be served, and on which cards it fits."""

from typing import TYPE_CHECKING, Any

from octavo.cli import options, startup
from octavo.config.flags import with_setting_flags
from octavo.config.settings import Settings, read_settings
from octavo.engine.startup.memory_estimate import CARDS, MemoryEstimate, gib
from octavo.models.loader.source import INDEX, read_json
from octavo.models.registry import load_family

if TYPE_CHECKING:
    from octavo.cli.preflight import CheckedModel

Table = dict[str, str]


@with_setting_flags(*Settings.model_fields)
def check(name: options.ModelArgument = None, **flags: Any) -> None:
    """Say how a model would be served, without downloading its weights. Takes serve's settings."""
    from octavo.cli.preflight import check_model
    from octavo.config.served_model import resolve_pooling, resolve_task

    server = resolve_task(read_settings(startup.given_flags(flags, name)))
    for settings in server.each_model():
        model = check_model(settings)
        stored, memory = model.served.source.stored_weight_bytes(), model.memory
        if stored and not memory:
            memory = MemoryEstimate(model.config, None, stored)
        print(model.served.name)
        _print("Served with", _features(model))
        if memory:
            _print("Memory, estimated", _memory(memory, model.plan.context_length, stored))
            _print("Cards", _cards(memory, model.plan.context_length))
    for config in resolve_pooling(server):
        print(config.name)
        length = f"{config.context_length:,} tokens"
        _print("Served with", {"task": config.task, "context length": length})


def _features(model: "CheckedModel") -> Table:
    config, plan = model.config, model.plan
    table = {
        "backend": plan.backend + (f", since {plan.reason}" if plan.reason else ""),
        "quantization": plan.quantization,
        "context length": f"{plan.context_length:,} tokens",
    }
    if not (plan.native and model.memory):
        paged = "if paged attention passes its probe at start"
        return table | {
            "same answer under any load": "not promised",
            "prefix caching": paged if plan.supports_kv_transfer else "no",
            "prefill and decode pools": paged if plan.supports_kv_transfer else "no",
            **dict.fromkeys(("speculation", "tensor parallelism", "CUDA graphs"), "no"),
        }
    splits = [str(ranks) for ranks in (2, 4, 8) if model.memory.of_one_rank(ranks)]
    return table | {
        "same answer under any load": "yes",
        "prefix caching": "off" if config.disable_prefix_caching else "yes",
        "prefill and decode pools": "yes",
        "speculation": _speculation(model),
        "tensor parallelism": f"over {', '.join(splits)} ranks" if splits else "no",
        "CUDA graphs": "off" if config.enforce_eager else "yes",
        "input": "text and images" if model.served.vision else "text only",
    }


def _speculation(model: "CheckedModel") -> str:
    config, native = model.config, model.plan.native
    if config.disable_speculation or not native:
        return "off"
    if config.draft_model:
        return "the draft model"
    if not (names := load_family(native.model_type).mtp_names_of(native)):
        return "prompt lookup"
    index = read_json(config.source.folder() / INDEX, optional=True)
    if not index:
        return "multi-token prediction if the checkpoint has a draft layer, or else prompt lookup"
    has_layer = f"{names.projection}.weight" in index["weight_map"]
    return "multi-token prediction" if has_layer else "prompt lookup"


def _memory(memory: MemoryEstimate, context: int, stored: int | None) -> Table:
    table = {"files": gib(stored)} if stored else {}
    table["weights"] = gib(memory.weight_bytes)
    if memory.model:
        table[f"cache of {context:,} tokens"] = gib(memory.sequence_bytes(context))
    return table


def _cards(memory: MemoryEstimate, context: int) -> Table:
    table, can_split = {}, memory.model and memory.config.gpu_fraction == 1
    for name, size in CARDS.items():
        table[name] = "does not fit on 8 cards" if can_split else "does not fit"
        if fit := memory.on_cards(size, context):
            count = "1 card" if fit.cards == 1 else f"{fit.cards} cards with tensor parallelism"
            table[name] = f"{count}, {gib(fit.cache_bytes)} left for the cache"
            if fit.longest_context < context:
                table[name] += f", which holds {fit.longest_context:,} tokens"
    return table


def _print(heading: str, table: Table) -> None:
    print(f"\n{heading}")
    for name, value in table.items():
        print(f"  {name:<28}{value}")
