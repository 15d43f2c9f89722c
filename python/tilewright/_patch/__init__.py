"""`tw.patch`: puts the fused operators into a model that someone else wrote."""

from tilewright._errors import ArgumentError
from tilewright._patch import activations, head, joint, norms, trials
from tilewright._patch.overrides import Override, override_of
from tilewright._torch import torch
from tilewright._torch_private.modules import Module


class Patch:
    """What `patch` did to a model. Its reports describe the model as it is now."""

    def __init__(self, model: Module) -> None:
        if not isinstance(model, Module):
            raise ArgumentError(f"patch takes a torch.nn.Module, not a {type(model).__name__}")
        self._model = model
        #: The modules that were examined and left alone, and why.
        self._reasons: dict[Module, str] = {}
        #: The names of the heads that no module declares.
        self._heads: list[str] = []
        joints = [(each, found) for each in model.modules() if (found := joint.find_joint(each))]
        for owner, (module, layer) in joints:
            try:
                joint.patch_joint(owner, module, layer)
            except trials.Mismatch as mismatch:
                self._reasons[module] = str(mismatch)
        if not joints:
            self._patch_heads()
        self._patch_layers()
        self._made = [override for _, _, override in self._overrides()]

    @property
    def replaced(self) -> dict[str, str]:
        """What runs in the place of each module, by the module's name."""
        skipped = self.skipped
        return {
            name: override.description
            for name, _, override in self._overrides()
            if override.description
            and not self._is_removed()
            and not any(name == left or name.startswith(f"{left}.") for left in skipped if left)
        }

    @property
    def skipped(self) -> dict[str, str]:
        """Why each module that might have been replaced was not, by the module's name."""
        if self._is_removed():
            return {}
        # A head may have been replaced or wrapped since.
        heads = [head.declared_head(module) for _, module, _ in self._overrides()]
        heads += [each for name, each in self._model.named_modules() if name in self._heads]
        reasons = {each: reason for each in heads if each and (reason := head.patch_head(each))}
        reasons |= self._reasons
        for _, module, override in self._overrides():
            if reason := override.obstacle(module):
                reasons[module] = reason
        return {
            name: reasons[each] for name, each in self._model.named_modules() if each in reasons
        }

    def remove(self) -> None:
        """Restores every module."""
        if not self._is_removed():
            for override in [*self._made, *(each for _, _, each in self._overrides())]:
                override.remove()

    def __repr__(self) -> str:
        lines = [f"Patch of {type(self._model).__name__}{', removed' * self._is_removed()}"]
        for title, entries in (("replaced", self.replaced), ("left", self.skipped)):
            groups: dict[tuple[str, str], list[str]] = {}
            for name, text in entries.items():
                pattern = ".".join("*" if part.isdigit() else part for part in name.split("."))
                groups.setdefault((pattern, text), []).append(name or "the model")
            for (pattern, text), names in groups.items():
                shown = f"{pattern} ({len(names)})" if len(names) > 1 else names[0]
                lines.append(f"  {title} {shown}: {text}")
        return "\n".join(lines)

    def _is_removed(self) -> bool:
        """By this Patch, or by another of the same model."""
        return bool(self._made) and all(override.is_removed for override in self._made)

    def _overrides(self) -> list[tuple[str, Module, Override]]:
        named = self._model.named_modules()
        return [(name, each, found) for name, each in named if (found := override_of(each))]

    def _patch_layers(self) -> None:
        with trials.isolated():
            for name, module in self._model.named_modules():
                is_norm = norms.is_candidate(module)
                if override_of(module) or not (is_norm or activations.is_candidate(name, module)):
                    continue
                path, _, own_name = name.rpartition(".")
                try:
                    trials.check_own_forward(module)
                    if is_norm:
                        norms.Norm(module)
                    else:
                        parent = self._model.get_submodule(path) if name else None
                        activations.Activation(module, own_name, parent)
                except trials.Mismatch as mismatch:
                    self._reasons[module] = str(mismatch)

    def _patch_heads(self) -> None:
        names = {module: name for name, module in self._model.named_modules()}
        heads = list(head.find_heads(self._model))
        for owner, layer in heads:
            head.patch_head(layer)
            if not (owner and head.follow(owner)):
                self._heads.append(names.get(layer, ""))
        if not heads:
            self._reasons[self._model] = "no head was found, so no loss is fused"


def patch(model: torch.nn.Module) -> Patch:
    """Makes `model` use Tilewright's fused operators, in place. See docs/language-models.md.

    Its weights, its names and, up to rounding, its results stay the same. Copies and pickles of it
    are ordinary models. Print the result to see what was replaced, and what was left and why.
    """
    return Patch(model)
