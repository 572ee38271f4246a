"""Finds sibling Rust modules that import each other, directly or through other siblings.

A module's imports include those of all its descendants. A name that a parent only re-exports counts
as an import of the module that defines it. Tests may import anything.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]


def read_modules(source: Path) -> dict[Module, str]:
    """Gives each module's code, without comments and tests."""
    modules = {}
    for file in source.rglob("*.rs"):
        parts = file.relative_to(source).with_suffix("").parts
        if "tests" not in parts:
            code = re.sub(r"//.*", "", file.read_text()).split("#[cfg(test)]\nmod tests {")[0]
            modules[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = code
    return modules


def imports(code: str) -> Iterator[Module]:
    """Gives each path of the `use` statements, with their braces multiplied out."""
    for statement in re.findall(r"(?m)^(?:pub\S* )?use ([^;]+);", code):
        prefixes: list[Module] = [()]
        path: Module = ()
        for token in re.findall(r"\w+|[{},*]", re.sub(r" as \w+", "", statement) + ","):
            if token == "{":
                prefixes.append(prefixes[-1] + path)
            elif token not in "},":
                path += (token,)
                continue
            elif path:
                yield prefixes[-1] + path
            if token == "}":
                prefixes.pop()
            path = ()


def resolve(modules: dict[Module, str], start: Module, path: Module) -> Module | None:
    """Gives the module that defines what `path` names in `start`, if that is in this crate."""
    if path[0] not in ("crate", "super", "self") and (*start, path[0]) not in modules:
        return None
    for name in path:
        if name == "crate":
            start = ()
        elif name == "super":
            start = start[:-1]
        elif (*start, name) in modules:
            start = (*start, name)
        elif name != "self":
            origin = next((it for it in imports(modules[start]) if it[-1] == name), None)
            return resolve(modules, start, origin) if origin else start
    return start


def find_circle(source: Path) -> list[Module] | None:
    modules = read_modules(source)
    graph: dict[Module, set[Module]] = defaultdict(set)
    for module, code in modules.items():
        spelled_out = re.findall(r"\b(?:crate|super)(?:::\w+)+", code)
        for path in [*imports(code), *(tuple(it.split("::")) for it in spelled_out)]:
            target = resolve(modules, module, path) or ()
            for depth, (ours, theirs) in enumerate(zip(module, target, strict=False), start=1):
                if ours != theirs:
                    graph[module[:depth]].add(target[:depth])
                    break
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return list(reversed(error.args[1]))
    return None


def main() -> None:
    for source in sys.argv[1:]:
        if circle := find_circle(Path(source)):
            sys.exit(f"{source}: {' imports '.join('::'.join(module) for module in circle)}")


if __name__ == "__main__":
    main()
