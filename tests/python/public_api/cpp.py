"""The declarations of the public headers, without comments, bodies and private parts."""

import pathlib
import re

HEADERS = pathlib.Path(__file__).parents[3] / "include/tilewright"

SCOPE = re.compile(r"(?:template <.*> )?(namespace|class|struct) ([\w:]+)[^()=]*")
ACCESS = re.compile(r"(public|protected|private): ")


def statements(text):
    """Pairs of a declaration, and what lies in the braces of its body."""
    start, depth, opened = 0, 0, None
    for mark in re.finditer(r"[(){};]", text):
        head = text[start : mark.start()].strip()
        if mark[0] == "{" and depth == 0:
            has_body = re.search(r"(\)( const)?( noexcept)?|\) : .*\})$", head)
            opened = mark if has_body or SCOPE.fullmatch(ACCESS.sub("", head)) else None
        depth += (mark[0] in "({") - (mark[0] in ")}")
        if depth == 0 and mark[0] == "}" and opened:
            yield text[start : opened.start()].strip(), text[opened.end() : mark.start()]
            start, opened = mark.end(), None
        elif depth == 0 and mark[0] == ";":
            yield head, None
            start = mark.end()


def within(text, scope, is_public=True):
    for head, body in statements(text):
        while access := ACCESS.match(head):
            is_public, head = access[1] == "public", head[access.end() :]
        inner = SCOPE.fullmatch(head)
        if not (head and is_public) or (inner and (body is None or "detail" in inner[2])):
            continue
        if not inner or inner[1] != "namespace":
            if body is not None:  # callers cannot tell where a function is defined
                head = head.removeprefix("inline ")
            yield f"{'::'.join(scope)}: " + re.sub(r"\) : .*", ")", head)
        if inner:
            yield from within(body, [*scope, inner[2]], inner[1] != "class")


def declarations_in(text):
    text = " ".join(re.sub(r"//.*|^#.*", "", text, flags=re.MULTILINE).split())
    return within(text.replace("( ", "("), [])


def declarations():
    for path in HEADERS.glob("*.h"):
        yield f"#include <tilewright/{path.name}>"
        yield from declarations_in(path.read_text("utf-8"))
