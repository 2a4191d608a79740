#!/usr/bin/env python3
"""Checks that every import in the library follows the layer order of `LAYERS`.

Usage: scripts/check_layers.py [SOURCE_DIRECTORY]

The check covers `use` declarations and qualified paths, under every `cfg`. It follows re-exports
to the defining module, so `crate::corpus::Batch` counts as an import of `corpus::reader`.
Comments and `#[cfg(test)]` modules are exempt.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# For each parent module, its children from the top layer down. A child may import only from later
# lines, so children joined by `|` are independent. The parent's own items are above all children.
LAYERS = {
    "crate": [
        "report",
        "compat | bench",
        "train",
        "interop | optimiser",
        "decode",
        "backend | eval",
        "model | synthetic",
        "corpus",
        "labels",
        "support",
    ],
    "crate::optimiser": ["driver", "auto", "batch | stochastic | margin", "core"],
    "crate::backend": [
        "cpu | gpu | distributed",
        "scalar | step_scales | training_batch",
        "traits",
    ],
    "crate::backend::cpu": ["training", "inference", "scoring", "lattice", "simd"],
    "crate::corpus": [
        "build",
        "features",
        "reader",
        "vocabulary",
        "template",
        "lexicon",
        "text | storage | normalisation",
    ],
}

TOKEN_PATTERN = re.compile(
    r"""
      //[^\n]* | /\*.*?\*/                                  # comments
    | b?r(?P<hashes>\#*)".*?"(?P=hashes) | "(?:[^"\\]|\\.)*"  # strings
    | '(?:[^'\\]|\\.[^']*)'                                 # characters
    | (?P<code>\w+ | :: | \S)
    """,
    re.DOTALL | re.VERBOSE,
)
TEST_MODULE_PATTERN = re.compile(r"# \[ cfg \( (all \( )?test\b[^]]*\] (pub )?mod \w+ $")

RustPath = tuple[str, ...]


@dataclass(frozen=True)
class Import:
    """A path as written, with its location as `file:line`."""

    path: RustPath
    location: str


@dataclass
class Module:
    """The imports of one module, and the path behind each name that a `use` binds in it."""

    imports: list[Import] = field(default_factory=list)
    bindings: dict[str, RustPath] = field(default_factory=dict)


def parse_use_tree(
    tokens: list[str], index: int, prefix: RustPath, leaves: list[tuple[RustPath, str]]
) -> int:
    """Appends the path and bound name of each leaf to `leaves`, and returns the next index."""
    while tokens[index] not in ("{", "}", ",", ";", "as"):
        if tokens[index] not in ("::", "*") and not (tokens[index] == "self" and prefix):
            prefix += (tokens[index],)
        index += 1
    if tokens[index] == "{":
        while tokens[index] != "}" and tokens[index + 1] != "}":
            index = parse_use_tree(tokens, index + 1, prefix, leaves)
        return index + (1 if tokens[index] == "}" else 2)
    is_renamed = tokens[index] == "as"
    leaves.append((prefix, tokens[index + 1] if is_renamed else prefix[-1]))
    return index + 2 * is_renamed


def parse_file(file: Path, name: RustPath, modules: dict[RustPath, Module]) -> None:
    """Adds the module `name` in `file` to `modules`, with all its descendants."""
    text = file.read_text(encoding="utf-8")
    matches = [match for match in TOKEN_PATTERN.finditer(text) if match["code"]]
    tokens = [match[0] for match in matches] + ["", ""]
    directory = file.parent if file.stem in ("lib", "mod") else file.with_suffix("")
    modules[name] = Module()
    # The module of each open brace; `None` inside a test module.
    scopes: list[RustPath | None] = [name]
    index = 0
    while index < len(matches):
        token, scope, start = tokens[index], scopes[-1], index
        paths: list[RustPath] = []
        index += 1
        if token == "mod":
            header = " ".join(tokens[max(start - 20, 0) : start + 2]) + " "
            is_exempt = scope is None or TEST_MODULE_PATTERN.search(header)
            child = None if scope is None or is_exempt else (*scope, tokens[index])
            if tokens[index + 1] == "{":
                scopes.append(child)
                modules.update({child: Module()} if child else {})
            elif child:
                leaf = directory / f"{child[-1]}.rs"
                parse_file(
                    leaf if leaf.exists() else leaf.with_suffix("") / "mod.rs", child, modules
                )
            index += 2
        elif token == "{":
            scopes.append(scope)
        elif token == "}":
            scopes.pop()
        elif scope and token == "use" and tokens[index] != "<":
            leaves: list[tuple[RustPath, str]] = []
            index = parse_use_tree(tokens, index, (), leaves)
            modules[scope].bindings.update({bound: path for path, bound in leaves})
            paths = [path for path, _ in leaves]
        elif token.isidentifier() and tokens[index] == "::":
            while tokens[index] == "::" and tokens[index + 1].isidentifier():
                index += 2
            paths = [tuple(tokens[start:index:2])]
        if scope and paths:
            line = text.count("\n", 0, matches[start].start()) + 1
            modules[scope].imports += [Import(path, f"{file}:{line}") for path in paths]


def find_defining_module(
    path: RustPath, scope: RustPath, modules: dict[RustPath, Module]
) -> RustPath | None:
    """Returns the module that defines `path` as written in `scope`, or `None` if it is not ours."""
    for index, segment in enumerate(path):
        binding = modules[scope].bindings.get(segment)
        if segment == "crate":
            scope = ("crate",)
        elif segment == "super":
            scope = scope[:-1]
        elif (*scope, segment) in modules:
            scope = (*scope, segment)
        elif binding and binding[0] != segment:
            return find_defining_module(binding + path[index + 1 :], scope, modules)
        elif segment != "self":
            return scope if index > 0 else None
    return scope


def get_layer_indices(parent: RustPath) -> dict[str, int]:
    """Returns the line of `LAYERS` for each child of `parent`; empty if they have no order."""
    lines = LAYERS.get("::".join(parent), [])
    return {child: index for index, line in enumerate(lines) for child in line.split(" | ")}


def is_import_allowed(importer: RustPath, imported: RustPath) -> bool:
    """Compares the two modules at their closest common ancestor."""
    depth = 1
    while depth < len(importer) and importer[: depth + 1] == imported[: depth + 1]:
        depth += 1
    indices = get_layer_indices(importer[:depth])
    if depth == len(importer) or importer[depth] not in indices:
        return True
    return depth < len(imported) and indices.get(imported[depth], -1) > indices[importer[depth]]


def find_violations(source_directory: Path) -> Iterator[str]:
    """Yields a message for each import against the order, and each module missing from it."""
    modules: dict[RustPath, Module] = {}
    parse_file(source_directory / "lib.rs", ("crate",), modules)
    for parent_name in LAYERS:
        parent = tuple(parent_name.split("::"))
        children = {name[-1] for name in modules if name[:-1] == parent}
        for child in sorted(children ^ get_layer_indices(parent).keys()):
            problem = "is missing from LAYERS" if child in children else "does not exist"
            yield f"{parent_name}::{child} {problem}"
    for name, module in modules.items():
        for item in module.imports:
            target = find_defining_module(item.path, name, modules)
            if target and not is_import_allowed(name, target):
                yield (
                    f"{item.location}: `{'::'.join(item.path)}` is defined in {'::'.join(target)}, "
                    f"which is not in a layer below {'::'.join(name)}"
                )


def main() -> int:
    default_directory = Path(__file__).resolve().parent.parent / "src"
    violations = list(find_violations(Path(sys.argv[1]) if sys.argv[1:] else default_directory))
    for violation in violations:
        print(violation, file=sys.stderr)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
