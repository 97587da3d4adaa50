"""Finding a model's head, and the blocks before it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def find_head(model: nn.Module, name: str | None) -> str:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    linear = [found for found, module in model.named_modules() if isinstance(module, nn.Linear)]
    if not linear:
        raise ValueError("the model has no nn.Linear to serve as its head")
    if name is not None and name not in linear:
        raise ValueError(
            f"head {name!r} is not an nn.Linear of the model; its last is {linear[-1]!r}"
        )
    name = linear[-1] if name is None else name
    head = model.get_submodule(name)
    own = dict(head.named_parameters())
    if "weight" not in own or own.keys() - {"weight", "bias"}:
        raise ValueError(f"the head {name!r} has other parameters than a weight and a bias")
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    if any(uses[id(p)] > 1 for p in own.values()):
        raise ValueError(f"the head {name!r} shares its weights with another layer; untie them")
    return name


def find_blocks(model: nn.Module, head: str, count: int, chosen: Sequence[str] | None) -> list[str]:
    """The last `count` blocks that are registered before the head, unless others are `chosen`."""
    if chosen is not None:
        modules = dict(model.named_modules())
        for name in chosen:
            if name not in modules or not list(modules[name].parameters()) or _holds(name, head):
                raise ValueError(f"{name!r} is not a layer with weights, apart from the head")
        return list(chosen)
    names = list(_units(model, "", head, Counter(map(type, model.modules()))))
    before = names[: names.index(head)]
    if count > len(before):
        raise ValueError(f"k is {count + 1}, but the model has only {len(before) + 1} such layers")
    return before[len(before) - count :]


def _units(module: nn.Module, name: str, head: str, kinds: Counter[type]) -> Iterator[str]:
    if not list(module.parameters()):
        return
    if name == head or not (_holds(name, head) or _is_grouping(module, kinds)):
        yield name
        return
    for key, child in module.named_children():
        yield from _units(child, f"{name}.{key}" if name else key, head, kinds)


def _is_grouping(module: nn.Module, kinds: Counter[type]) -> bool:
    """Whether to look inside `module` for blocks, rather than count it as one."""
    children = list(module.children())
    if isinstance(module, _CONTAINERS):
        return bool(children)
    if kinds[type(module)] == 1:  # such as a backbone
        return any(isinstance(inner, _CONTAINERS) for inner in module.modules())
    if len(children) != 1 or not isinstance(children[0], _CONTAINERS):
        return False
    members = list(children[0].children())  # a stage is nothing but a run of like blocks
    return len(set(map(type, members))) == 1 and bool(list(members[0].children()))


def _holds(outer: str, inner: str) -> bool:
    return outer == "" or f"{inner}.".startswith(f"{outer}.")
