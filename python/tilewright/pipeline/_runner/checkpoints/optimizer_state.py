"""An optimiser's state and settings, by the names of the parameters and not by their numbers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tilewright._errors import ArgumentError

SETTINGS, STATE = "optimizer.settings.", "optimizer.state."  # how names begin

_PER_RANK = ("params", "param_names")


def parameters_of(
    optimizer: Optimizer, names: Mapping[Tensor, str]
) -> list[tuple[int, int, str, Tensor]]:
    """Each parameter of the stages that the optimiser has: its group, number, name and itself."""
    if not isinstance(optimizer, Optimizer):
        raise ArgumentError(
            f"optimizer is a {type(optimizer).__name__}, not a torch.optim.Optimizer"
        )
    members = [
        (i, each) for i, group in enumerate(optimizer.param_groups) for each in group["params"]
    ]
    found = [(i, number, names[w], w) for number, (i, w) in enumerate(members) if w in names]
    # Other ranks' parameters are harmless, since they never get a gradient.
    strangers = [each for _, each in members if each not in names]
    if any(optimizer.state.get(each) for each in strangers) or (members and not found):
        raise ArgumentError(
            "the optimizer trains a parameter that is in neither the stages nor the loss; make it "
            "from runner.parameters()"
        )
    return found


def entries(optimizer: Optimizer, names: Mapping[Tensor, str]) -> dict[str, dict[str, Any]]:
    """For each parameter's name, what a checkpoint holds of it."""
    parameters, packed = parameters_of(optimizer, names), optimizer.state_dict()
    found = {}
    for group, number, name, _ in parameters:
        state = packed["state"].get(number, {})
        settings = {k: v for k, v in packed["param_groups"][group].items() if k not in _PER_RANK}
        summary = {"type": type(optimizer).__name__, "group": settings, "state": list(state)}
        found[name] = {SETTINGS + name: summary} | {
            state_key(name, key): value for key, value in state.items()
        }
    return found


def state_key(name: str, key: object) -> str:
    return f"{STATE}{name}.{key}"


def state_dict(
    optimizer: Optimizer, names: Mapping[Tensor, str], loaded: Mapping[str, Any]
) -> dict[str, Any]:
    """The argument of `load_state_dict`, from the entries of a checkpoint."""
    groups, state = optimizer.state_dict()["param_groups"], {}
    firsts: dict[int, str] = {}
    seen = set()
    for group, number, name, _ in parameters_of(optimizer, names):
        if (summary := loaded.get(SETTINGS + name)) is None:
            continue
        if summary["type"] != type(optimizer).__name__:
            raise ArgumentError(
                f"the state of {name} is that of {summary['type']}, not {type(optimizer).__name__}"
            )
        first = firsts.setdefault(group, name)
        if repr(summary["group"]) != repr(loaded[SETTINGS + first]["group"]):
            raise ArgumentError(
                f"{first} and {name} are in one group of the optimizer, but were saved with "
                "different settings"
            )
        groups[group] |= summary["group"]
        own = {key: loaded[state_key(name, key)] for key in summary["state"]}
        # Each copy of a tied weight is updated apart, so it needs its own state.
        if name in seen:
            own = {k: v.clone() if torch.is_tensor(v) else v for k, v in own.items()}
        seen.add(name)
        if own:
            state[number] = own
    return {"state": state, "param_groups": groups}
