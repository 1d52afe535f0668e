"""AttnLRP's rules (Achtibat et al. 2024), as changes to the backward pass. Relevance is then input times gradient.

The rules are hooks on autograd's graph. So the forward pass is the model's own, and eager, fused and exported attention
all arrive as the same few operations.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import redispatch_function
from torch.utils._pytree import tree_map_only

from mlflow_xai.predictors.pytorch.calls import Interceptor
from mlflow_xai.predictors.pytorch.gradients import gradient_of

type Node = Any
type Rule = Callable[[Node, Tensor, tuple[Any, ...]], tuple[Any, ...]]
"""From a node, the gradient of its output and the plain gradients of its inputs, to the gradients that go on."""

# fmt: off
_KEEP_THE_VALUES = frozenset({
    "view", "unsafe_view", "reshape_alias", "expand", "squeeze", "unsqueeze", "clone", "to_copy", "alias",
})
_GRADIENT_IS_THE_RULE = _KEEP_THE_VALUES | {
    # Linear operations, for which input times gradient is the epsilon rule.
    "accumulate_grad", "t", "transpose", "permute", "select", "slice", "split", "split_with_sizes", "unsafe_split",
    "unbind", "cat", "stack", "as_strided", "index", "index_select", "index_put", "index_put_impl", "index_add",
    "index_copy", "gather", "scatter", "scatter_add", "masked_fill", "masked_scatter", "masked_select", "where", "roll",
    "flip", "repeat", "copy", "fill", "zero", "tril", "triu", "diagonal", "unfold", "im2_col", "col2_im",
    "pixel_shuffle", "pixel_unshuffle", "add", "sub", "rsub", "neg", "sum", "mean", "cumsum", "embedding",
    "embedding_bag",
    # Operations that pass an input on, or a multiple of it.
    "relu", "leaky_relu", "prelu_kernel", "abs", "max", "min", "amax", "amin", "maximum", "minimum", "topk", "sort",
    # The paper's rule for softmax is its Taylor expansion at the input.
    "softmax", "safe_softmax", "log_softmax",
}
_ELEMENTWISE = _KEEP_THE_VALUES | {
    "add", "sub", "rsub", "neg", "mul", "div", "pow", "sqrt", "rsqrt", "reciprocal", "exp", "tanh", "sigmoid", "erf",
    "softplus", "hardsigmoid", "hardtanh", "clamp", "clamp_min", "relu",
}
# fmt: on
_PRODUCTS = {"mul": 0, "mm": 0, "bmm": 0, "mv": 0, "dot": 0, "convolution": 0, "addmm": 1, "baddbmm": 1}
"""With the place of the first of their two factors."""
_ACTIVATIONS: dict[str, Callable[[Node, Tensor], Tensor]] = {
    "gelu": lambda node, x: functional.gelu(x, approximate=node._saved_approximate),
    "silu": lambda _, x: functional.silu(x),
    "mish": lambda _, x: functional.mish(x),
    "hardswish": lambda _, x: functional.hardswish(x),
    "elu": lambda node, x: torch.ops.aten.elu(x, node._saved_alpha, node._saved_scale, node._saved_input_scale),
    "hardtanh": lambda node, x: x.clamp(node._saved_min_val, node._saved_max_val),
    "clamp": lambda node, x: x.clamp(node._saved_min, node._saved_max),
    "clamp_min": lambda node, x: x.clamp(min=node._saved_min),
    "pow": lambda node, x: x**node._saved_exponent,
}


class Propagated(NamedTuple):
    gradient: Tensor
    """It is NaN in the rows whose relevance met an operation that has no rule."""
    without_rule: set[str]
    met_attention: bool


def propagate(total: Tensor, inputs: Tensor) -> Propagated:
    """The gradient of `total` under the rules."""
    reached: dict[str, bool] = {}

    def apply(node: Node, rule: Rule | None, found: tuple[Any, ...], arriving: tuple[Any, ...]) -> Any:
        name = _name(node)
        if all(gradient is None for gradient in arriving):
            return None
        if (rule is None or _attends(name)) and any(g is not None and g.nan_to_num().any() for g in arriving):
            reached[name] = rule is not None
            if rule is None:
                return tuple(g if g is None else g.masked_fill(g != 0, torch.nan) for g in found)
        return rule and rule(node, arriving[0], found)

    with ExitStack() as hooks:  # a hook refers to its node, and the collector cannot see that cycle
        for node in _graph(total):
            if (rule := _rule_for(node)) is not _unchanged or _attends(_name(node)):
                hooks.enter_context(node.register_hook(partial(apply, node, rule)))
        gradient = gradient_of(total, inputs)
    return Propagated(gradient, {name for name, has_rule in reached.items() if not has_rule}, any(reached.values()))


class GammaRule(Interceptor):
    """In each linear layer and convolution, contributions of the output's own sign count 1 + gamma times.

    Each output keeps its value to the last bit, and only its gradient changes.
    """

    names = frozenset({"linear", "conv1d", "conv2d", "conv3d", "multi_head_attention_forward"})

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma

    def on_call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "multi_head_attention_forward":
            with self:  # to see the linear layers inside it
                return redispatch_function(function, (), args, kwargs)
        output = function(*args, **kwargs)
        weight = args[1] if len(args) > 1 else kwargs["weight"]
        if not output.requires_grad or not isinstance(weight if weight._base is None else weight._base, nn.Parameter):
            return output
        args, kwargs = tree_map_only(Tensor, torch.abs, (args, kwargs))
        own = output.detach()
        # A contribution c of that sign is (c + sign * |c|) / 2, so one more pass over absolute values finds them all.
        favoured = output + own.sign() * (self.gamma / (2 + self.gamma)) * function(*args, **kwargs)
        scaled = favoured * (own / favoured.detach()).nan_to_num_(0, 0, 0)
        return own + (scaled - scaled.detach())


def _graph(total: Tensor) -> Iterator[Node]:
    waiting = [total.grad_fn] if total.grad_fn else []
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        fresh = {parent for parent, _ in _operands(node)} - seen
        seen |= fresh
        waiting += fresh


def _operands(node: Node) -> list[tuple[Node, int]]:
    """The operands that depend on the input."""
    return [edge for edge in node.next_functions if edge[0] is not None]


def _name(node: Node) -> str:
    """The operation, as `native_layer_norm` for the node `NativeLayerNormBackward0`."""
    return _snake_case(type(getattr(node, "_wrapped_node", node)).__name__)


@cache
def _snake_case(kind: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", re.sub(r"Backwards?\d*$", "", kind)).lower()


def _attends(name: str) -> bool:
    return name in ("softmax", "safe_softmax") or name.startswith("scaled_dot_product")


def _rule_for(node: Node) -> Rule | None:
    name, flows = _name(node), [parent is not None for parent, _ in node.next_functions]
    if isinstance(node, torch.autograd.function.BackwardCFunction):  # a custom function may have any name
        return None
    if name in _GRADIENT_IS_THE_RULE or re.search(r"_pool\d|_pad|^upsample_", name):
        return _unchanged
    if hasattr(node, "_wrapped_node"):  # it works in place on a view, where only a constant factor is plain
        return _unchanged if name in ("mul", "div") and sum(flows) == 1 else None
    if name.startswith("scaled_dot_product"):
        weights, values = 0.5 if flows[2] else 1, 0.5 if any(flows[:2] + flows[3:]) else 1
        each = weights / max(1, sum(flows[:2]))
        return _shares(each, each, values, weights)
    if name in ("mul", "div") and flows == [True, True]:
        return _product_rule(name, *node.next_functions)
    if name in _PRODUCTS:
        first = _PRODUCTS[name]
        return _shares(*[1] * first, 0.5, 0.5, 1) if flows[first : first + 2] == [True, True] else _unchanged
    if name == "div" or (name.endswith("batch_norm") and not node._saved_training):
        return None if any(flows[1:]) else _unchanged
    if any(flows[1:]):
        return None
    if name == "tanh" or (name in _ACTIVATIONS and hasattr(node, "_saved_self")):
        return _identity
    return _normalisation if name in ("native_layer_norm", "native_group_norm", "fused_rms_norm") else None


def _unchanged(node: Node, arriving: Tensor, found: tuple[Any, ...]) -> tuple[Any, ...]:
    return found


def _shares(*shares: float) -> Rule:
    """Gives each operand that share of the relevance. One that gets none counts as a constant."""
    return lambda node, arriving, found: tuple(
        None if gradient is None or not share else gradient * share for gradient, share in zip(found, shares)
    )


def _identity(node: Node, arriving: Tensor, found: tuple[Any, ...]) -> tuple[Any, ...]:
    """An activation hands each element's relevance on as it is, so its slope is output over input."""
    if (name := _name(node)) == "tanh":  # autograd keeps only its output
        after = node._saved_result
        below_one = 1 - torch.finfo(after.dtype).eps / 2
        before = after.clamp(-below_one, below_one).atanh()
    else:
        after = _ACTIVATIONS[name](node, before := node._saved_self)
    return arriving * (after / before).nan_to_num_(0, 0, 0), *found[1:]


def _normalisation(node: Node, arriving: Tensor, found: tuple[Any, ...]) -> tuple[Any, ...]:
    """With the spread held constant, a normalisation is linear."""
    name, weight = _name(node), node._saved_weight
    if weight is not None:
        arriving = arriving * (weight.view(-1, *[1] * (arriving.ndim - 2)) if "group" in name else weight)
    inverse_spread = (node._saved_result1 if "rms" in name else node._saved_result2).reshape(-1, 1)
    scaled = arriving.reshape(len(inverse_spread), -1) * inverse_spread
    centred = scaled if "rms" in name else scaled.sub_(scaled.mean(1, keepdim=True))
    return centred.view(arriving.shape).to(found[0].dtype), *found[1:]


def _product_rule(name: str, first: tuple[Node, int], second: tuple[Node, int]) -> Rule | None:
    """Factors share the relevance equally, unless one is the spread of a normalisation or the gate of an activation."""
    if _only_scales(second, first):
        return _shares(1, 0)
    if name == "div":
        return None
    return _shares(0, 1) if _only_scales(first, second) else _shares(0.5, 0.5)


def _only_scales(factor: tuple[Node, int], other: tuple[Node, int]) -> bool:
    (source, steps), (other_source, other_steps) = _traced_back(factor), _traced_back(other)
    multiples = _KEEP_THE_VALUES | {"mul", "div", "neg"}
    is_own_gate = source == other_source and other_steps <= multiples and not steps <= multiples
    # A sigmoid is not 0 at 0, so its slope under the identity rule would have no bound.
    return is_own_gate or _is_spread(source[0]) or _name(factor[0]) in ("sigmoid", "hardsigmoid")


def _is_spread(node: Node) -> bool:
    if (name := _name(node)) not in ("mean", "sum"):
        return name in ("var", "std", "linalg_vector_norm", "norm")
    summed = node.next_functions[0][0]
    return _name(summed) == "pow" or (_name(summed) == "mul" and len(set(summed.next_functions)) == 1)


def _traced_back(edge: tuple[Node, int], depth: int = 16) -> tuple[tuple[Node, int], frozenset[str]]:
    """The tensor of which this one is a function element by element, and the operations in between."""
    name = _name(edge[0])
    if name in _ELEMENTWISE and depth:
        sources, steps = zip(*(_traced_back(operand, depth - 1) for operand in set(_operands(edge[0]))))
        if len(set(sources)) == 1:
            return sources[0], frozenset({name}).union(*steps)
    return edge, frozenset()
