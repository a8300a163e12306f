"""The Python reference, from the package's signatures and docstrings. Nothing is imported."""

from collections.abc import Iterator
from typing import Any

import griffe

import cpp_api
from markup import ROOT, call, code, paragraphs, prose, table

_SECTIONS = {
    "The engine": ["ShardedEngine", "StepResult", "PendingSave"],
    "Frameworks": [
        "transformers.sharded",
        "accelerate.Accelerator",
        "lightning.ShardlineStrategy",
        "pytorch_lightning.ShardlineStrategy",
        "fabric.ShardlineStrategy",
    ],
    "Ranks and devices": ["init", "World", "ignore_preemption"],
    "Memory": ["plan", "Plan", "estimate", "Memory"],
    "Weights and layers": ["load_weights", "IncompatibleKeys", "Linear", "switch_linear"],
    "Profiles": ["Profile", "Summary"],
    "Errors": ["Error", "PlacementError", "RankError", "CheckpointError"],
}
_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


def _public_text(expression: object) -> str:
    return str(expression).replace("_core.", "").replace("'", '"')


def _signature(name: str, function: griffe.Function, returns: bool = True) -> str:
    parameters: list[str] = []
    for each in function.parameters:
        if each.kind is griffe.ParameterKind.keyword_only and not any(p[0] == "*" for p in parameters):
            parameters.append("*")
        if each.name != "self":
            stars = _STARS.get(each.kind, "") if each.kind else ""
            default = f" = {each.default}" * (each.default is not None and not stars)
            parameters.append(_public_text(f"{stars}{each.name}: {each.annotation}{default}"))
    return code("python", call(name, parameters, f" -> {_public_text(function.returns)}" * returns))


def _docstring(documented: Any) -> Iterator[str]:
    for section in documented.docstring.parse("google", warnings=False) if documented.docstring else ():
        if section.kind is griffe.DocstringSectionKind.text:
            yield prose(section.value)
        else:
            head = "argument" if section.kind is griffe.DocstringSectionKind.parameters else "attribute"
            yield table([head, "meaning"], [(f"`{e.name}`", prose(e.description)) for e in section.value])


def _compiled_class(kind: griffe.Class) -> Iterator[str]:
    """It has no docstrings, and the same members as the C++ class of its name."""
    described = cpp_api.descriptions()
    yield prose(described[kind.name])
    rows = [
        (f"`{name}`", f"`{each.annotation}`", prose(described.get(f"{kind.name}.{name}", "")))
        for name, each in kind.attributes.items()
    ]
    if rows:
        yield table(["attribute", "type", "meaning"], rows)


def _class(name: str, kind: griffe.Class) -> Iterator[str]:
    start: Any = kind.all_members.get("__init__")
    if start and not any(
        word in str(each.annotation) for each in start.parameters for word in ("_core", "Planner")
    ):
        yield _signature(name, start, returns=False) * (len(start.parameters) > 1)
    yield from _docstring(kind)
    members: dict[str, Any] = {**kind.members, **kind.inherited_members}
    for key, member in members.items():
        # What a strategy inherits are the hooks that its framework calls.
        is_hook = "." in name.removeprefix("shardline.") and key != "engine"
        if member.docstring and not key.startswith("_") and not is_hook:
            yield f"#### {key}{'()' * member.is_function}"
            if member.is_function:
                yield _signature(key, member)
            yield from _docstring(member)


def _entry(package: Any, path: str) -> Iterator[str]:
    found, name = package[path], f"shardline.{path}"
    found = found.final_target if found.is_alias else found
    found = found[path] if found.is_module else found  # plan() has the name of its module
    yield f"### {path}"
    if found.module.name == "_core":
        yield from _compiled_class(found)
    elif found.is_class:
        yield from _class(name, found)
    else:
        yield _signature(name, found)
        yield from _docstring(found)


def render() -> str:
    package: Any = griffe.load("shardline", search_paths=[ROOT / "python"], allow_inspection=False)
    listed = {path for paths in _SECTIONS.values() for path in paths}
    if missing := set(map(str, package.exports)) - listed - {"__version__"}:
        raise SystemExit(f"Give {', '.join(sorted(missing))} a section in docs/tools/python_api.py.")
    engine = package["ShardedEngine"]
    options = {each.name for each in engine["__init__"].parameters} - {"self"}
    if missing := {name for name in options if f"\n    {name}: " not in engine.docstring.value}:
        raise SystemExit(f"Describe {', '.join(sorted(missing))} in the docstring of ShardedEngine.")
    return paragraphs(
        part
        for title, paths in _SECTIONS.items()
        for part in [f"## {title}", *(part for path in paths for part in _entry(package, path))]
    )
