"""Random subscripts that stay in range."""

from dataclasses import dataclass

from random_programs.scope import ONE, Declarations, Dim, Integer, fixed


@dataclass(frozen=True)
class Entry:
    """One entry of a subscript, and the extent that it leaves, if any."""

    text: str
    dim: Dim | None = None
    gathers: bool = False


def tuple_of(items):
    items = list(items)
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def in_brackets(entries):
    return f"[{', '.join(entry.text for entry in entries) or '...'}]"


def as_argument(entries):
    """The subscript as tw.store takes it, where Python has no syntax for slices."""

    def spelled(text):
        if ":" not in text or "[" in text:
            return text
        return f"slice({', '.join(part or 'None' for part in text.split(':'))})"

    return tuple_of(spelled(entry.text) for entry in entries)


def dims_of(entries):
    """The entries that leave an axis. A gather comes first if a slice parts it from a scalar."""
    kept = [entry for entry in entries if entry.dim]
    picks = [i for i, entry in enumerate(entries) if entry.gathers or not entry.dim]
    if picks and picks[-1] - picks[0] >= len(picks):
        kept.sort(key=lambda entry: not entry.gathers)
    return kept


def owned_entry(part):
    return Entry(part.text) if isinstance(part, Integer) else Entry(part.span, part)


class Subscripts(Declarations):
    def integer(self):
        """An expression of Python integers."""
        known = [each.text for each in self.scope.integers] + [dim.size for dim in self.lengths]
        a, b = self.pick(*known), self.pick(*known, "2", "3")
        return self.pick(
            a, a, f"({a} + {b})", f"({a} - {b})", f"({a} * {b})", f"({a} // 2)", f"min({a}, {b})"
        )

    def position(self, dim):
        """A scalar index into `dim`, which is never empty."""
        options = [str(self.random.randrange(-dim.least, dim.least)), f"({dim.size} - 1)"]
        options.append(f"{self.integer()} % {dim.size}")
        for each in self.scope.integers:
            if each.least >= 0 and each.most < dim.least:
                shift = self.random.randrange(dim.least - each.most)
                options += [each.text, f"{each.text} + {shift}", f"{dim.size} - 1 - {each.text}"]
        return self.pick(*options)

    def entry_for(self, axis, wanted, may_gather):
        """An entry that takes `wanted` elements from `axis`, or None if there is no way."""
        if axis.automatic:
            return Entry(":", wanted) if axis is wanted else None
        options = []
        if axis is wanted:
            options += [":"] * 5 + ["::-1"]
        elif wanted.span and wanted.reach <= axis.least:
            shift = self.random.randint(0, axis.least - wanted.reach)
            start, stop = f"{wanted.span}.start", f"{wanted.span}.stop"
            options += [wanted.span] * 3 + [f"{wanted.span} + {shift}", f"{start}:{stop}"]
            if 2 * wanted.reach <= axis.least:
                options += [f"2 * {start}:2 * {stop}:2"] * 2
        elif not wanted.automatic and wanted.most <= axis.least:
            shift = self.random.randint(0, axis.least - wanted.most)
            options += [f":{wanted.size}", f"{shift}:{shift} + {wanted.size}"]
            options.append(f"{axis.size} - {wanted.size}:{axis.size}")
            if 2 * wanted.most <= axis.least:
                options.append(f"1:2 * {wanted.size} + 1:2")
        if may_gather and axis.least > 0 and self.chance(0.08 if options else 0.5):
            scrambled = f"({wanted.positions} * {self.pick(1, 2, -1, 5)} + {self.integer()})"
            return Entry(f"{scrambled} % {axis.size}", wanted, gathers=True)
        return Entry(self.pick(*options), wanted) if options else None

    def view(self, source, shape):
        """Text that reads `source` and broadcasts to `shape`, and its own shape; or None."""
        entries, places = [], {}
        for axis, dim in enumerate(source.dims):
            part = source.owned.get(axis)
            free = [i for i, wanted in enumerate(shape) if i not in places.values()]
            free = [i for i in free if shape[i] is not ONE]
            if self.chance(0.15):
                free.reverse()
            free.sort(key=lambda i: (part or dim) not in (shape[i], shape[i].over))
            may_gather = not any(entry.gathers for entry in entries)
            for i in free:
                if part:
                    entry = owned_entry(part) if part is shape[i] else None
                else:
                    entry = self.entry_for(dim, shape[i], may_gather)
                if entry:
                    places[id(entry)] = i
                    break
            else:
                if isinstance(part, Dim) or dim.automatic or not (part or dim.least):
                    return None
                entry = owned_entry(part) if part else Entry(self.position(dim))
            entries.append(entry)
        text = self.pick(*source.names)
        if not source.is_tile or any(entry.text != ":" for entry in entries):
            text += in_brackets(entries)
        return self._arrange(text, [places[id(entry)] for entry in dims_of(entries)], shape)

    @staticmethod
    def _arrange(text, places, shape):
        """Moves each axis of `text` to its place in `shape`."""
        order = sorted(range(len(places)), key=places.__getitem__)
        if order != sorted(order):
            text += ".T" if order == sorted(order, reverse=True) else f".permute{tuple(order)}"
        axes = range(min(places, default=len(shape)), len(shape))
        if len(axes) > len(places):
            text += f"[{', '.join(':' if i in places else 'None' for i in axes)}]"
        return text, tuple(shape[i] if i in places else ONE for i in axes)

    def window(self, target):
        """Entries that select some elements of `target`, each at most once."""
        entries = []
        for axis, dim in enumerate(target.dims):
            if axis in target.owned:
                entries.append(owned_entry(target.owned[axis]))
            elif dim.automatic or self.chance(0.45):
                entries.append(Entry(":", dim))
            else:
                entries.append(self._part_of(dim, not any(entry.gathers for entry in entries)))
        return entries

    def _part_of(self, dim, may_scatter):
        options = [Entry("::-1", dim)]
        options += [Entry(span.span, span) for span in self.scope.spans if span.over is dim] * 4
        options = [entry for entry in options if not entry.dim.automatic]
        if dim.least > 0:
            shorter = Dim(f"({dim.size} - 1)", dim.least - 1, dim.most - 1)
            half = Dim(f"(({dim.size} + 1) // 2)", (dim.least + 1) // 2, (dim.most + 1) // 2)
            count = self.random.randint(1, min(dim.least, 20))
            start = self.random.randint(0, dim.least - count)
            options += [Entry("1:", shorter), Entry(":-1", shorter), Entry("::2", half)]
            options += [Entry(f"{start}:{start + count}", fixed(count)), Entry(self.position(dim))]
            if may_scatter:
                rotated = f"(tw.arange({dim.size}) + {self.integer()}) % {dim.size}"
                options.append(Entry(rotated, dim, gathers=True))
        return self.pick(*options)
