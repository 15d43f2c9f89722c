"""A program that works with one release works with every later one."""

import inspect

import pytest

from public_api import PINS, cpp, python


@pytest.mark.parametrize("path", PINS, ids=lambda path: path.stem)
def test_the_interface_is_the_pinned_one(path):
    pinned, present = set(path.read_text("utf-8").splitlines()), set(PINS[path]())
    assert sorted(pinned - present) == [], "programs rely on these; edit a line only to extend it"
    assert sorted(present - pinned) == [], "settle these names, then run `python -m public_api`"


def test_a_header_is_read_as_its_users_see_it():
    text = """
    namespace a::detail { int hidden(); }
    namespace a {
    class Later;
    enum class Form { One, Two };
    class B : public C {
      int secret_;
     public:
      B(Shape s = {}) : s_(s), t_{1} {}  // a comment; with marks {
      int size() const { return {1}; }
      int field = {};
     private:
      void helper();
    };
    }"""
    assert list(cpp.declarations_in(text)) == [
        "a: enum class Form { One, Two }",
        "a: class B : public C",
        "a::B: B(Shape s = {})",
        "a::B: int size() const",
        "a::B: int field = {}",
    ]


def docstring_of(value):
    overloads = getattr(value, "__nb_signature__", None)
    return any(overload[1] for overload in overloads) if overloads else value.__doc__


def test_every_public_class_and_function_has_a_docstring():
    missing = [
        name
        for name, value in python.objects()
        if (inspect.isclass(value) or callable(value))
        and not name.endswith(("__", ".forward", ".extra_repr", ".reset_parameters"))
        and not docstring_of(value)
    ]
    assert missing == []
