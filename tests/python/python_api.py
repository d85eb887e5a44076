"""Lists the public names of the Python package, and how each can be called."""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import deltakern
from deltakern.cli.options import build_parser

# Users get these from functions, so their constructors are ours to change.
_MADE_FOR_USERS = {
    "deltakern": ("Backend", "Kernel", "Plan", "Status"),
    "deltakern.webgpu": ("Adapter", "Array", "GatedDeltaLayer", "State"),
}


def public_modules():
    """Those with no underscore in front. All below `cli` is the command's own."""
    package = Path(deltakern.__file__).parent
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if "cli" not in parts[:-1] and not any(part.startswith("_") for part in parts):
            yield ".".join(parts)


def _parameter(parameter):
    """A class goes by its name, as what it prints is up to its library."""
    if parameter.default is not parameter.empty and inspect.isclass(parameter.default):
        return f"{parameter.name}={parameter.default.__name__}"
    return str(parameter.replace(annotation=parameter.empty))


def _function(name, function):
    """What a call must give is in the heading, so only optional parameters can be added."""
    required, optional = [], []
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        text = _parameter(each)
        if each.kind == each.VAR_KEYWORD:
            optional.append(text)
        elif each.default is not each.empty:
            optional.append(text if each.kind == each.KEYWORD_ONLY else f"{position}: {text}")
        else:
            required.append(f"{text}=" if each.kind == each.KEYWORD_ONLY else text)
    return {f"{name}({', '.join(required)})": optional}


def _class(name, kind, constructible):
    attributes, methods = [], {}
    for owner in (each for each in kind.__mro__ if each.__module__.startswith("deltakern")):
        attributes += inspect.get_annotations(owner)
        if not dataclasses.is_dataclass(owner) and "__init__" in vars(owner):
            targets = re.findall(r"^ +(self\..*?) = ", inspect.getsource(owner.__init__), re.M)
            attributes += re.findall(r"self\.(\w+)", " ".join(targets))
        for member, value in vars(owner).items():
            special = ("__call__", "__getitem__", "__init__" * constructible)
            if isinstance(value, property):
                attributes.append(member)
            elif inspect.isroutine(value) and (member[0] != "_" or member in special):
                function = getattr(kind, member)
                methods |= _function(f"{name}.{member}", getattr(function, "__func__", function))
    bases = ", ".join(base.__name__ for base in kind.__bases__ if base.__name__[0] != "_")
    public = sorted({f".{each}" for each in attributes if each[0] != "_"})
    return {f"class {name}({bases})": public, **methods}


def module_listing(module_name):
    module, listing = importlib.import_module(module_name), {}
    for short in module.__all__:
        name, value = f"{module_name}.{short}", getattr(module, short)
        if inspect.isclass(value):
            listing |= _class(name, value, short not in _MADE_FOR_USERS.get(module_name, ()))
        elif callable(value):
            listing |= _function(name, value)
        elif isinstance(value, int):
            listing[f"{name} = {value}"] = []
        else:
            listing[name] = list(value) if isinstance(value, tuple) else []
    return listing


def command_listing(parser=None):
    parser = parser or build_parser("")
    listing = {parser.prog: []}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                listing |= command_listing(command)
            continue
        values = action.choices or [{0: "", "+": "VALUE...", "?": ""}.get(action.nargs, "VALUE")]
        for flag in action.option_strings or [action.metavar]:
            listing[parser.prog] += [f"{flag} {value}".strip() for value in values]
    return listing
