"""Swaps a model's linear layers, experts and embedding for ones on our kernels."""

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

from octavo.models.backends.transformers.linear_ops import Packed, Products

_ROUTER = re.compile(r"\b(gate|router)\b|_gate$")  # small, and a near tie decides which experts run
_FLOATS = torch.bfloat16, torch.float16, torch.float32
_EXPERT_ERROR = 0.2  # FP8 makes about a quarter of it


class Unpacked(Tensor):
    """Stands for a packed weight. Many models ask for its dtype, and only a few for its values."""

    values_of: Callable[[], Tensor]
    rows_of: Callable[[Tensor], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, products: Products, packed: Packed, dtype: torch.dtype, transposed: bool = False
    ) -> "Unpacked":
        def values() -> Tensor:
            eye = torch.eye(packed.inputs + 1, packed.inputs, device=products.device)
            columns = products.linear(packed, eye)
            columns = (columns[:-1] - columns[-1]).to(dtype)  # the last is the bias alone
            return (columns if transposed else columns.T).contiguous()

        shape = (packed.inputs, packed.outputs) if transposed else (packed.outputs, packed.inputs)
        made: Unpacked = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=products.device)
        made.values_of = functools.cache(values)
        made.rows_of = functools.partial(products.embed, packed, dtype=dtype)
        return made

    def __init__(self, *arguments: object) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.embedding.default:
            return args[0].rows_of(args[1])
        args, kwargs = tree_map_only(cls, lambda each: each.values_of(), (args, kwargs or {}))
        return op(*args, **kwargs)


class Swapper:
    """Modules keep their class and attributes, and get another `forward` and `weight`.

    `dtype` is that of activations. Unless `quantize`, weights keep the type that they have.
    """

    def __init__(
        self, products: Products, dtype: torch.dtype, quantize: torch.dtype | None
    ) -> None:
        self._products, self._dtype, self._quantize = products, dtype, quantize

    def swap_tables(self, model: Any) -> None:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        table = None
        if _plain(head, nn.Linear):
            tied = head.weight is getattr(embedding, "weight", None) and head.bias is None
            packed = self._linear("output layer", head, True)
            table = packed if tied else None
        if isinstance(embedding, nn.Embedding) and embedding.max_norm is None:
            self._stand_in(
                embedding, table or self._pack("embedding", embedding.weight, None, True)
            )

    def swap_layers(self, model: Any, progress: Callable[[int, int], None] | None) -> None:
        modules = list(model.named_modules())
        for done, (name, module) in enumerate(modules, 1):
            if _plain(module, nn.Linear, Conv1D) and not _ROUTER.search(name):
                self._linear(name, module, False)
            elif _plain(module, NewGELUActivation):  # the same function, in one pass and not eight
                module.forward = functools.partial(nn.functional.gelu, approximate="tanh")
            elif hasattr(module, "is_transposed") and hasattr(module, "has_gate"):
                self._experts(name, module)
            if progress:
                progress(done, len(modules))

    def _linear(self, name: str, module: Any, table: bool) -> Packed:
        transposed = isinstance(module, Conv1D)
        values = module.weight.T.contiguous() if transposed else module.weight
        packed = self._pack(name, values, module.bias, table)
        module.forward = functools.partial(self._products.linear, packed)
        self._stand_in(module, packed, transposed)
        return packed

    def _experts(self, name: str, module: Any) -> None:
        """Those of transformers' experts interface, if ours then give what the module's own do."""
        names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        stacks = [getattr(module, each, None) for each in names]
        if not all(type(stack) is nn.Parameter and stack.itemsize > 1 for stack in stacks):
            return
        before = self._products.weight_bytes
        up, down = (
            self._pack(name, stack.mT if module.is_transposed else stack, None, False)
            for stack in (getattr(module, each) for each in names)
        )

        def project(packed: Packed, stack: str, x: Tensor, experts: Tensor) -> Tensor:
            y = self._products.linear(packed, x, experts)
            return y + getattr(module, f"{stack}_bias")[experts] if module.has_bias else y

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            experts, choices = top_k_index.flatten().long(), top_k_index.shape[-1]
            x = project(up, names[0], hidden_states.repeat_interleave(choices, 0), experts)
            x = module._apply_gate(x) if module.has_gate else module.act_fn(x)
            x = project(down, names[1], x, experts).view(-1, choices, down.outputs)
            return (x * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

        x = torch.randn(2, up.inputs, generator=torch.Generator().manual_seed(0))
        chosen, weights = torch.tensor([[0, up.experts - 1]] * 2), torch.tensor([[0.7, 0.2]] * 2)
        x, weights = x.to(module.down_proj), weights.to(module.down_proj)
        own = inspect.unwrap(type(module).forward)
        expected = own(module, x, chosen.to(x.device), weights).float().cpu()
        stored = [module._parameters.pop(each) for each in names]
        module.to(self._products.device)
        found = forward(*(t.to(self._products.device) for t in (x, chosen, weights))).float().cpu()
        if (found - expected).norm() <= _EXPERT_ERROR * expected.norm():
            module.forward = forward
        else:
            module._parameters.update(zip(names, stored, strict=True))
            self._products.weight_bytes = before

    def _pack(self, name: str, values: Tensor, bias: Tensor | None, table: bool) -> Packed:
        # FP8's three mantissa bits are too few for logits.
        dtype = (torch.int8 if table else self._quantize) if self._quantize else values.dtype
        return self._products.pack(name, values.detach(), bias, dtype, table)

    def _stand_in(self, module: nn.Module, packed: Packed, transposed: bool = False) -> None:
        del module.weight
        vars(module)["weight"] = Unpacked(self._products, packed, self._dtype, transposed)


def floats_of(model: nn.Module) -> list[Tensor]:
    """bitsandbytes may store its codes under a float's type."""
    tensors = *model.parameters(), *model.buffers()
    return [t for t in tensors if t.dtype in _FLOATS and not hasattr(t, "quant_state")]


def _plain(module: Any, *classes: type) -> bool:
    """A subclass, or a module whose `forward` was replaced, may compute anything."""
    return type(module) in classes and "forward" not in vars(module)
