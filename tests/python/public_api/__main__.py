"""Only ever adds lines: removing one is a decision, to be made by hand."""

from public_api import PINS

for path, declarations in PINS.items():
    lines = {*path.read_text("utf-8").splitlines(), *declarations()}
    path.write_text("".join(f"{line}\n" for line in sorted(lines)), "utf-8")
