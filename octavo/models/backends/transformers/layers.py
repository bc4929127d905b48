"""Replaces a transformers model's linear layers, MoE experts and embedding with our kernels."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from octavo.models.backends.transformers.linear_ops import LinearOps, PackedWeight
from octavo.models.loader.tensors import FLOAT_TYPES, Progress

# MoE routers stay in torch: they are small, and a near tie decides which experts run.
_ROUTER = re.compile(r"\b(gate|router)\b|_gate$")
_MAX_EXPERT_ERROR = 0.2  # relative; FP8's rounding makes about a quarter of it


class WeightProxy(Tensor):
    """A tensor that stands in for a module's `weight` once that has been packed for the kernels.

    Many models ask for a weight's dtype or shape, and only a few for its values. The values are
    rebuilt at their first use, and an embedding lookup goes straight to the kernel.
    """

    values_of: Callable[[], Tensor]
    rows_of: Callable[[Tensor], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, ops: LinearOps, packed: PackedWeight, dtype: torch.dtype, transposed: bool
    ) -> "WeightProxy":
        def values() -> Tensor:
            # The layout is the kernels' own, so the values come from multiplying by the identity.
            eye = torch.eye(packed.inputs + 1, packed.inputs, device=ops.device)
            columns = ops.linear(packed, eye)
            columns = (columns[:-1] - columns[-1]).to(dtype)  # the last is the bias alone
            return (columns if transposed else columns.T).contiguous()

        shape = (packed.inputs, packed.outputs) if transposed else (packed.outputs, packed.inputs)
        made: WeightProxy = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=ops.device)
        made.values_of = functools.cache(values)
        made.rows_of = functools.partial(ops.embed, packed, dtype=dtype)
        return made

    def __init__(self, *arguments: object) -> None:
        """Does nothing: `__new__` has made the tensor."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.embedding.default:
            return args[0].rows_of(args[1])
        args, kwargs = tree_map_only(cls, lambda each: each.values_of(), (args, kwargs or {}))
        return op(*args, **kwargs)


class LayerReplacer:
    """Moves a model's layers onto our kernels, in place.

    A module keeps its class and attributes, and gets another `forward` and `weight`. `dtype` is the
    type of activations. Weights are quantised to `quantize`, or keep their type if that is None.
    """

    def __init__(self, ops: LinearOps, dtype: torch.dtype, quantize: torch.dtype | None) -> None:
        self._ops, self._dtype, self._quantize = ops, dtype, quantize

    def replace_embeddings(self, model: Any) -> None:
        """Replaces the output layer and the input embedding. Tied ones share one packed weight."""
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        table = None
        if _is_stock(head, nn.Linear):
            tied = head.weight is getattr(embedding, "weight", None) and head.bias is None
            packed = self._replace_linear("output layer", head, table=True)
            table = packed if tied else None
        if isinstance(embedding, nn.Embedding) and embedding.max_norm is None:
            table = table or self._pack("embedding", embedding.weight, None, table=True)
            self._set_proxy(embedding, table)

    def replace_layers(self, model: Any, progress: Progress | None) -> None:
        """Replaces the linear layers, except MoE routers, and the experts."""
        modules = list(model.named_modules())
        for done, (name, module) in enumerate(modules, 1):
            if _is_stock(module, nn.Linear, Conv1D) and not _ROUTER.search(name):
                self._replace_linear(name, module, table=False)
            elif _is_stock(module, NewGELUActivation):
                # The same function, in one pass and not eight.
                module.forward = functools.partial(nn.functional.gelu, approximate="tanh")
            elif hasattr(module, "is_transposed") and hasattr(module, "has_gate"):
                self._replace_experts(name, module)
            if progress:
                progress(done, len(modules))

    def _replace_linear(self, name: str, module: Any, table: bool) -> PackedWeight:
        transposed = isinstance(module, Conv1D)
        values = module.weight.T.contiguous() if transposed else module.weight
        packed = self._pack(name, values, module.bias, table)
        module.forward = functools.partial(self._ops.linear, packed)
        self._set_proxy(module, packed, transposed)
        return packed

    def _replace_experts(self, name: str, module: Any) -> None:
        """Replaces a module of transformers' experts interface, if the result stays the same."""
        names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        stacks: list[Any] = [getattr(module, each, None) for each in names]
        if not all(type(stack) is nn.Parameter and stack.itemsize > 1 for stack in stacks):
            return
        before = self._ops.weight_bytes
        up, down = (
            self._pack(name, stack.mT if module.is_transposed else stack, None, table=False)
            for stack in stacks
        )

        def project(packed: PackedWeight, stack: str, x: Tensor, experts: Tensor) -> Tensor:
            y = self._ops.linear(packed, x, experts)
            return y + getattr(module, f"{stack}_bias")[experts] if module.has_bias else y

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            experts, top_k = top_k_index.flatten().long(), top_k_index.shape[-1]
            x = project(up, names[0], hidden_states.repeat_interleave(top_k, 0), experts)
            x = module._apply_gate(x) if module.has_gate else module.act_fn(x)
            x = project(down, names[1], x, experts).view(-1, top_k, down.outputs)
            return (x * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

        # Compare with the module's own forward on two random tokens.
        x = torch.randn(2, up.inputs, generator=torch.Generator().manual_seed(0))
        chosen, weights = torch.tensor([[0, up.experts - 1]] * 2), torch.tensor([[0.7, 0.2]] * 2)
        x, weights = x.to(module.down_proj), weights.to(module.down_proj)
        own = inspect.unwrap(type(module).forward)
        expected = own(module, x, chosen.to(x.device), weights).float().cpu()
        stored = [module._parameters.pop(each) for each in names]
        module.to(self._ops.device)
        found = forward(*(t.to(self._ops.device) for t in (x, chosen, weights))).float().cpu()
        if (found - expected).norm() <= _MAX_EXPERT_ERROR * expected.norm():
            module.forward = forward
        else:
            module._parameters.update(zip(names, stored, strict=True))
            self._ops.weight_bytes = before

    def _pack(self, name: str, values: Tensor, bias: Tensor | None, table: bool) -> PackedWeight:
        dtype = self._quantize or values.dtype
        if self._quantize and table:
            dtype = torch.int8  # FP8's three mantissa bits are too few for logits
        return self._ops.pack(name, values.detach(), bias, dtype, table)

    def _set_proxy(self, module: nn.Module, packed: PackedWeight, transposed: bool = False) -> None:
        del module.weight
        vars(module)["weight"] = WeightProxy(self._ops, packed, self._dtype, transposed)


def float_tensors(model: nn.Module) -> list[Tensor]:
    """Returns the model's parameters and buffers that hold floats.

    It leaves out bitsandbytes' weights, whose codes may be stored under a float type.
    """
    tensors = *model.parameters(), *model.buffers()
    return [t for t in tensors if t.dtype in FLOAT_TYPES and not hasattr(t, "quant_state")]


def _is_stock(module: Any, *classes: type) -> bool:
    """Whether a module is exactly one of `classes`, with its own `forward`.

    A subclass, or a module whose `forward` was replaced, may compute anything.
    """
    return type(module) in classes and "forward" not in vars(module)
