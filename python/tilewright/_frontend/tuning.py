"""The arguments and the result of `Kernel.tune`. The search is in src/runtime/tuner.cpp."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from tilewright._errors import ArgumentError

_MOST_CHOICES = 1_000_000


@dataclass(frozen=True)
class Tuning:
    """The fastest settings that `Kernel.tune` found.

    `tile_sizes` has one size for each loop that does not give its own, in the kernel's order.
    `seconds` is the time of one call, and `untuned_seconds` the time with the first choice and the
    compiler's own sizes. `trials` is 0 if the result came from the cache.
    """

    choices: dict[str, object]
    tile_sizes: tuple[int, ...]
    seconds: float
    untuned_seconds: float
    trials: int


class Choices:
    """Every combination of the values for some Const parameters, the last varying fastest."""

    def __init__(
        self,
        choices: Mapping[str, Iterable[object]] | None,
        constants: Collection[str],
        given: Collection[str],
    ) -> None:
        if not isinstance(choices, Mapping | None):
            raise ArgumentError(f'choices is {choices!r}, but must be like {{"block": [32, 64]}}')
        self._values: dict[str, list[object]] = {}
        for name, values in (choices or {}).items():
            if name not in constants:
                known = ", ".join(constants) or "none"
                raise ArgumentError(
                    f"choices names {name!r}, but the Const parameters are: {known}"
                )
            if name in given:
                raise ArgumentError(f"{name} has choices, so leave it out of the arguments")
            is_several = isinstance(values, Iterable) and not isinstance(values, str)
            self._values[name] = list(values) if is_several else []
            if not self._values[name]:
                raise ArgumentError(f"choices[{name!r}] is {values!r}, but must list some values")
        self.count = math.prod(map(len, self._values.values()))
        if self.count > _MOST_CHOICES:
            raise ArgumentError(
                f"choices has {self.count} combinations; the most is {_MOST_CHOICES}"
            )

    def __getitem__(self, number: int) -> dict[str, object]:
        chosen = {}
        for name, values in reversed(self._values.items()):
            number, position = divmod(number, len(values))
            chosen[name] = values[position]
        return dict(reversed(chosen.items()))

    def __repr__(self) -> str:
        return repr(self._values)


@contextlib.contextmanager
def progress_bar(label: str, shown: bool) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the fraction done. Only terminals and notebooks show a bar."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    visible = shown and (console.is_terminal or console.is_jupyter)
    # A thread that redraws it would disturb the timings.
    with Progress(console=console, transient=True, auto_refresh=False, disable=not visible) as bar:
        task = bar.add_task(label, total=1)
        yield lambda done: bar.update(task, completed=done, refresh=True)
