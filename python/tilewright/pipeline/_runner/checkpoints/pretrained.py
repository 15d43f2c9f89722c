"""Reads a rank's weights from a folder of safetensors, such as `save_pretrained` writes."""

import copy
import importlib
import itertools
import json
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.checkpoints.named_state import MODEL, PipelineState


def load(state: PipelineState, folder: Path) -> None:
    """Like `from_pretrained`, converts types and ignores tensors that the model has no use for."""
    own = {n: v for n, v in state.values.items() if n.startswith(MODEL) and isinstance(v, Tensor)}
    part = next(iter(state.stages.values())).part
    model = None if part is None else part.unsplit
    adapted = getattr(model, "get_base_model", None)  # PEFT's
    base = adapted() if adapted else model
    stored_names = {name: name.removeprefix(MODEL) for name in own}
    if model is not None and adapted:
        stored_names = _names_in_base(model, base, own)
    # One file may hold a tied weight under any of its names.
    aliases: dict[str, list[str]] = {}
    pairs = [(state.names[own[name]], stored) for name, stored in stored_names.items()]
    for original, stored in itertools.chain.from_iterable(state.comm.gather(pairs)):
        aliases.setdefault(original, []).append(stored)
    loaded: dict[str, Any] = {}
    initialisers: list[Callable[[], None]] = []

    def read() -> None:
        wanted = {name for each in stored_names for name in aliases[state.names[own[each]]]}
        if hasattr(base, "from_pretrained") and hasattr(base, "base_model_prefix"):
            found = _read_with_transformers(base, folder, wanted, set().union(*aliases.values()))
        else:
            found = _read_by_name(folder, wanted)
        for name, stored_name in stored_names.items():
            candidates = [stored_name, *aliases[state.names[own[name]]]]
            value = next((found[each] for each in candidates if each in found), None)
            if value is None:
                raise ArgumentError(f"{folder} has no {stored_name}")
            if value.shape != own[name].shape:
                raise ArgumentError(
                    f"{stored_name} has shape {list(own[name].shape)}, but in {folder} it has "
                    f"{list(value.shape)}"
                )
            loaded[name] = _sharded_like(own[name], value)
        if part is not None:
            new = {name.removeprefix(MODEL) for name in own.keys() - stored_names.keys()}
            initialisers.extend(_initialiser(model, name) for name in sorted(new & part.unfilled))

    def assign() -> None:
        state.assign(loaded)
        # Other ranks draw for other adapters, and all replicas must draw the same.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed + state.comm.rank)
            for initialise in initialisers:
                initialise()

    seed = state.replicas.gather(torch.initial_seed() % 2**32)[0]
    state.on_all(read)
    state.on_all(assign)


def _names_in_base(model: nn.Module, base: Any, names: Collection[str]) -> dict[str, str]:
    """What the names were before PEFT wrapped the model. The adapters' own are left out."""
    prefix = MODEL + next(path for path, each in model.named_modules() if each is base) + "."
    adapters, found = set(getattr(model, "peft_config", ())), {}
    for name in names:
        parts = name.removeprefix(prefix).split(".")
        if "modules_to_save" in parts:  # a trained copy of a module of the base
            at = parts.index("modules_to_save")
            del parts[at : at + 2]
        if name.startswith(prefix) and adapters.isdisjoint(parts):
            found[name] = ".".join(p for p in parts if p not in ("base_layer", "original_module"))
    return found


def _initialiser(model: Any, name: str) -> Callable[[], None]:
    """For a weight of a new adapter, which PEFT left on the meta device with the base model."""
    path, _, rest = name.partition(".lora_")
    kind, adapter, *_ = (*rest.split("."), "")
    method = getattr(model.peft_config.get(adapter), "init_lora_weights", None)
    weight = model.get_parameter(name) if kind in ("A", "B") else None
    if weight is None or method not in (True, "gaussian") or isinstance(weight, DTensor):
        raise ArgumentError(
            f"{name} began on the meta device, and is no part of a pretrained base model; only "
            "plain LoRA adapters can be initialised here, and only before they are sharded"
        )

    @torch.no_grad()
    def initialise() -> None:
        layer, device = model.get_submodule(path), weight.device
        parts = nn.ModuleList([layer.lora_A[adapter], layer.lora_B[adapter]]).cpu()
        layer.reset_lora_parameters(adapter, method)
        parts.to(device)

    return initialise


def _read_with_transformers(
    model: Any, folder: Path, names: set[str], all_names: set[str]
) -> dict[str, Tensor]:
    """Its files may name and arrange the weights in other ways than its models do."""
    # accelerate would take the string "cpu" for a place to offload to.
    devices = dict.fromkeys(names, torch.device("cpu"))
    devices |= dict.fromkeys(all_names - names, torch.device("meta"))
    # transformers initialises what is missing.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The following device_map keys do not match any submod")
        loaded, report = type(model).from_pretrained(
            folder,
            config=copy.deepcopy(model.config),
            dtype=model.dtype,
            device_map=devices,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    found = {name: each for name, each in loaded.state_dict().items() if not each.is_meta}
    # The caller refuses these, by their shapes.
    found |= {
        name: torch.empty(shape, device="meta") for name, shape, _ in report["mismatched_keys"]
    }
    return {name: found[name] for name in (names & found.keys()) - set(report["missing_keys"])}


def _read_by_name(folder: Path, names: set[str]) -> dict[str, Tensor]:
    safetensors, found = importlib.import_module("safetensors"), {}
    files = sorted(folder.glob("*.safetensors"))
    if (index := folder / "model.safetensors.index.json").is_file():
        files = [
            folder / each for each in set(json.loads(index.read_bytes())["weight_map"].values())
        ]
    for path in files:
        with safetensors.safe_open(path, "pt") as file:
            for name in names.intersection(file.keys()):
                if name in found:
                    raise ArgumentError(f"several files in {folder} have {name}")
                found[name] = file.get_tensor(name)
    return found


def _sharded_like(weight: Tensor, value: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return value
    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
