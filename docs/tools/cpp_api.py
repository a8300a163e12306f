"""The C++ reference, from the declarations and comments in include/shardline/."""

import functools
import re
from collections.abc import Iterator

from cxxheaderparser.simple import ClassScope, NamespaceScope, parse_string
from cxxheaderparser.types import Field, Function, Method, PQName

from markup import ROOT, call, code, paragraphs, prose, table

#: In the order of the page. The others, which are not named here, follow.
_FIRST = ["engine.h", "options.h", "world.h", "checkpoint.h", "step_result.h"]
_NOT_SHOWN = ("batch.h", "shardline.h")


@functools.cache
def _headers() -> dict[str, NamespaceScope]:
    folder = ROOT / "include/shardline"
    names = dict.fromkeys([*_FIRST, *sorted(each.name for each in folder.glob("*.h"))])
    # The parser expands no macros.
    texts = {name: re.sub(r"TORCH_MODULE\(\w+\);", "", (folder / name).read_text()) for name in names}
    return {
        name: parse_string(text).namespace.namespaces["shardline"]
        for name, text in texts.items()
        if name not in _NOT_SHOWN
    }


def _comment(doxygen: str | None) -> str:
    return re.sub(r"(?m)^///<? ?", "", doxygen or "").strip()


def _name(name: PQName) -> str:
    return name.segments[-1].format()


def _methods(scope: ClassScope) -> list[Method]:
    return [
        each
        for each in scope.methods
        if each.access == "public" and not each.destructor and _comment(each.doxygen) != "Internal."
        if not any(parameter.name == "other" for parameter in each.parameters)  # moves
    ]


def _fields(scope: ClassScope) -> list[Field]:
    return [each for each in scope.fields if each.access == "public"]


def descriptions() -> dict[str, str]:
    """The comment on each class and member, by names such as "Memory" and "Memory.total"."""
    found = {}
    for scope in (each for header in _headers().values() for each in header.classes):
        owner = _name(scope.class_decl.typename)
        found[owner] = _comment(scope.class_decl.doxygen)
        found |= {f"{owner}.{each.name}": _comment(each.doxygen) for each in _fields(scope)}
        found |= {f"{owner}.{_name(each.name)}": _comment(each.doxygen) for each in _methods(scope)}
    return found


def _signature(function: Function) -> str:
    start = "static " * function.static + (
        f"{function.return_type.format()} " if function.return_type else ""
    )
    end = " const;" if isinstance(function, Method) and function.const else ";"
    return call(start + _name(function.name), [each.format() for each in function.parameters], end)


def _functions(functions: list[Function] | list[Method]) -> str:
    """One block of declarations, each below its comment."""

    def declared(each: Function) -> str:
        comment = "".join(f"\n// {line}" for line in _comment(each.doxygen).splitlines())
        return f"{comment}\n" * bool(comment) + _signature(each)

    return code("cpp", "\n".join(map(declared, functions)).strip()) if functions else ""


def _meaning(field: Field) -> str:
    """A field without a comment takes that of its enum."""
    enums = {_name(each.typename): each.doxygen for header in _headers().values() for each in header.enums}
    return prose(_comment(field.doxygen or enums.get(field.type.format())))


def _default(field: Field) -> str:
    return f"`{value}`" if (value := field.value.format() if field.value else "{}") != "{}" else "empty"


def _class(scope: ClassScope, owner: str = "") -> Iterator[str]:
    name = owner + _name(scope.class_decl.typename)
    bases = ", ".join(f"`{each.typename.format()}`" for each in scope.class_decl.bases)
    yield f"### {name}"
    yield prose(_comment(scope.class_decl.doxygen)) + f" Derives from {bases}." * bool(bases)
    if fields := _fields(scope):
        rows = [(f"`{f.name}`", f"`{f.type.format()}`", _default(f), _meaning(f)) for f in fields]
        yield table(["field", "type", "default", "meaning"], rows)
    yield _functions(_methods(scope))
    for inner in scope.classes:
        yield from _class(inner, f"{name}::")


def _header(name: str, header: NamespaceScope) -> Iterator[str]:
    yield f"## shardline/{name}"
    if header.enums:
        rows = [
            (f"`{_name(e.typename)}`", ", ".join(f"`{v.name}`" for v in e.values), prose(_comment(e.doxygen)))
            for e in header.enums
        ]
        yield table(["enum class", "values", "meaning"], rows)
    for scope in header.classes:
        yield from _class(scope)
    if header.functions:
        yield f"### Functions of {name}"
        yield _functions(header.functions)


def render() -> str:
    return paragraphs(part.strip() for item in _headers().items() for part in _header(*item))
