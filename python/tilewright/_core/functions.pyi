"""The element-wise functions in the table of operations, src/ir/op.h."""

from . import Tile, _Value

def floor(x: _Value) -> Tile:
    """Rounds down, keeping the type."""

def round(x: _Value) -> Tile:
    """Rounds to the nearest integer, with ties to even, keeping the type."""

def sqrt(x: _Value) -> Tile:
    """The square root."""

def exp(x: _Value) -> Tile:
    """e to the power x."""

def exp2(x: _Value) -> Tile:
    """2 to the power x."""

def expm1(x: _Value) -> Tile:
    """exp(x) - 1, accurate for small x."""

def log(x: _Value) -> Tile:
    """The natural logarithm."""

def log1p(x: _Value) -> Tile:
    """log(1 + x), accurate for small x."""

def tanh(x: _Value) -> Tile:
    """The hyperbolic tangent."""

def sigmoid(x: _Value) -> Tile:
    """1 / (1 + exp(-x))."""

def erf(x: _Value) -> Tile:
    """The error function."""

def sin(x: _Value) -> Tile:
    """The sine of x radians."""

def cos(x: _Value) -> Tile:
    """The cosine of x radians."""

def stop_gradient(x: _Value) -> Tile:
    """x itself, which a generated backward takes for a constant."""
