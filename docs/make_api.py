"""Write docs/api.md from the docstrings of the public names: `python docs/make_api.py`.

With `--pin` it also writes tests/public_api.txt, after a deliberate change to the public surface.
"""

import argparse
import dataclasses
import enum
import functools
import importlib
import inspect
import re
import typing
from pathlib import Path

PACKAGES = [
    "trajkit",
    "trajkit.sampler",
    "trajkit.policies",
    "trajkit.envs",
    "trajkit.spaces",
    "trajkit.evaluation",
    "trajkit.performance",
    "trajkit.returns",
    "trajkit.torch",
    "trajkit.jax",
    "trajkit.replay",
    "trajkit.io",
    "trajkit.text",
    "trajkit.testing",
    "trajkit.testing.probes",
    "trajkit.testing.strategies",
]
PAGE = Path(__file__).with_name("api.md")
PINNED = Path(__file__).parents[1] / "tests" / "public_api.txt"


def public_names(package):
    module = importlib.import_module(package)
    return {name: getattr(module, name) for name in module.__all__}


def is_ours(value):
    return getattr(value, "__module__", "").startswith("trajkit")


def members(cls):
    """Each public method and property that trajkit gives the class, with the class that has it."""
    found = {}
    for owner in filter(is_ours, reversed(cls.__mro__)):
        for name, value in vars(owner).items():
            is_attribute = isinstance(value, property | functools.cached_property)
            if not name.startswith("_") and (is_attribute or inspect.isroutine(value)):
                found[name] = owner
    return found


def signature(value):
    """As `(a, b=1)`, or "" for what is not called."""
    if isinstance(value, type):
        value = value.__init__
    if not callable(value) or not is_ours(value):
        return ""
    found = inspect.signature(value)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in found.parameters.values()
        if parameter.name != "self"
    ]
    text = str(found.replace(parameters=parameters, return_annotation=found.empty))
    return re.sub(r"<class '[\w.]*\.(\w+)'>|<[^<>]*>|floats\(.*?\)", lambda m: m[1] or "...", text)


def prose(value):
    """The docstring as Markdown, with its Args and the like as lists."""
    lines, is_list = [], False
    for line in (inspect.getdoc(value) or "").splitlines():
        if line in ("Args:", "Attributes:", "Returns:", "Raises:"):
            lines += [f"*{line[:-1]}*", ""]
            is_list = line != "Returns:"
        elif is_list and (entry := re.match(r"    ([\w*.]+): (.*)", line)):
            lines.append(f"- `{entry[1]}`: {entry[2]}")
        elif lines[-2:-1] == ["*Returns*"] or (is_list and line.startswith("     ")):
            lines.append(f"  {line.strip()}")
        elif "PYTEST" not in line:
            lines.append(line)
    return "\n".join(lines).strip()


def section(name, value, listed, described):
    """`described` has the class under which each inherited member was first described."""
    if not callable(value) or typing.get_origin(value):
        text = re.sub(r"[a-z_.]+\.(?=[A-Z])", "", repr(value))  # a type, without its modules
        return [f"### `{name}`", f"`{text}`"]
    parts = [f"### `{name}`", f"`{name}{signature(value)}`", prose(value)]
    if isinstance(value, type):
        own = members(value)
        bases = [base for base in value.__mro__[1:] if base in listed]
        if bases:
            parts.append(f"It also has all that `{bases[0].__name__}` has.")
        shared = {}
        for member, owner in own.items():
            is_documented = owner is value and vars(owner)[member].__doc__
            if not is_documented and any(member in members(base) for base in bases):
                continue
            if (first := described.setdefault((owner, member), name)) != name:
                shared.setdefault(first, []).append(f"`{member}`")
                continue
            attribute = getattr(value, member)
            text = prose(attribute).replace("\n", "\n  ").replace("\n  \n", "\n\n")
            parts.append(f"- `{member}{signature(attribute)}`{': ' * bool(text)}{text}")
        parts += [f"As in `{first}`: {', '.join(names)}." for first, names in shared.items()]
    return parts


def page():
    packages = {package: public_names(package) for package in PACKAGES}
    listed = [value for names in packages.values() for value in names.values() if callable(value)]
    described = {}
    links = [f"[`{package}`](#{package.replace('.', '')})" for package in PACKAGES]
    parts = [
        "# API reference",
        "Written by `make_api.py`, from the docstrings.",
        " ·\n".join(links),
    ]
    for package, names in packages.items():
        parts += [f"## {package}", prose(importlib.import_module(package))]
        for name, value in names.items():
            if package == "trajkit" or name not in packages["trajkit"]:
                parts += section(name, value, listed, described)
    return "\n\n".join(filter(None, parts)) + "\n"


def surface():
    """A line for each public name, field, method and property, and those of `commands`."""
    for package in PACKAGES:
        for name, value in public_names(package).items():
            yield f"{package}.{name}{signature(value)}"
            if isinstance(value, type) and (
                package == "trajkit" or name not in public_names("trajkit")
            ):
                for member in members(value):
                    yield f"{package}.{name}.{member}{signature(getattr(value, member))}"
                yield from (f"{package}.{name}.{field}" for field in fields(value))
    yield from commands()


def fields(cls):
    """The names in a dataclass, a named tuple or an enum."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if issubclass(cls, enum.Enum):
        return [member.name for member in cls]
    return cls._fields if issubclass(cls, tuple) else []


def commands():
    """A line for each argument of each command, with its default, and one for each choice."""
    for command in importlib.import_module("trajkit.cli")._COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"trajkit.cli._{command}").add_arguments(parser)
        for action in parser._actions:
            for name in action.option_strings or [action.metavar or action.dest]:
                line = f"trajkit {command} {name}"
                if action.required:
                    yield f"{line}{'...' * (action.nargs == '+')}, required"
                else:
                    yield line if action.nargs == 0 else f"{line}, by default {action.default}"
                yield from (f"{line} {choice}" for choice in action.choices or ())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pin", action="store_true")
    if parser.parse_args().pin:
        PINNED.write_text("\n".join(sorted(surface())) + "\n", encoding="utf-8")
    PAGE.write_text(page(), encoding="utf-8")
