"""Lists what the C and C++ headers and the Rust crate declare."""

import os
import re
import shutil
import subprocess

import pytest

from pins import ROOT


def _compiler(*arguments, source):
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    command = [compiler, f"-I{ROOT}/include", f"-I{ROOT}/src", *arguments, "-"]
    return subprocess.check_output(command, input=source, text=True)


def _preprocess(language, pattern):
    """Our own lines of the public headers that match."""
    headers = sorted((ROOT / "include/deltakern").glob(pattern))
    text = _compiler("-E", "-x", language, source="".join(f'#include "{h}"\n' for h in headers))
    parts = re.split(r'^# \d+ "(.*)".*$', text, flags=re.M)[1:]
    files = zip(parts[::2], parts[1::2], strict=True)
    return "".join(lines for name, lines in files if name in map(str, headers))


def _declarations(text, ends=";"):
    """Each one at the outermost level: its head on one line, and what its braces hold."""
    start = opened = depth = 0
    for at, character in enumerate(text + ends):
        depth += (character in "([{") - (character in ")]}")
        if character == "{" and depth == 1:
            opened = at
        elif depth == 0 and character in ends + "}":
            braces = character == "}"
            if head := " ".join(text[start : opened if braces else at].split()):
                yield head.replace("( ", "(").replace(", )", ")"), text[opened + 1 : at] * braces
            start = at + 1


def _evaluate(expressions, folder):
    prints = "".join(f'std::printf("%lld ", (long long)({each}));' for each in expressions)
    includes = '#include <cstdio>\n#include "core/structs.h"\n#include "deltakern/deltakern.h"\n'
    program = folder / "evaluate"
    _compiler("-std=c++20", "-o", program, "-xc++", source=f"{includes}int main() {{{prints}}}")
    return dict(zip(expressions, map(int, subprocess.check_output(program).split()), strict=True))


class CHeaders:
    def __init__(self, folder):
        self.functions, self.typedefs, self.constants, self.structs = [], [], [], {}
        for head, body in _declarations(_preprocess("c", "*.h")):
            if head == "enum":
                self.constants += re.findall(r"\bDK_\w+", body)
            elif body:
                self.structs[head.split()[-1]] = {
                    re.search(r"(\w+)(\)\(.*|\[.*)?$", field)[1]: field
                    for field, _ in _declarations(body)
                }
            elif head.startswith("typedef"):
                self.typedefs.append(head)
            elif head not in self.structs:
                self.functions.append(head.removeprefix('__attribute__((visibility("default"))) '))
        expressions = list(self.constants)
        for name, fields in self.structs.items():
            expressions += [f"sizeof({name})", f"dk::kOldestSize<{name}>"]
            for field in fields:
                expressions += [f"offsetof({name}, {field})", f"sizeof({name}::{field})"]
        self.value = _evaluate(expressions, folder)

    def listing(self):
        headers = sorted((ROOT / "include/deltakern").iterdir())
        text = "".join(path.read_text() for path in headers if path.suffix == ".h")
        listing = {
            "headers": [path.name for path in headers],
            "macros": re.findall(r"#define (DK_\w+)", text),
            "functions": self.functions,
            "types": self.typedefs,
            "constants": [f"{name} = {self.value[name]}" for name in self.constants],
        }
        for name, fields in self.structs.items():
            if "struct_size" in fields:
                size = f"takes a struct_size from {self.value[f'dk::kOldestSize<{name}>']}"
            else:
                size = f"has {self.value[f'sizeof({name})']} bytes"
            listing[f"struct {name}"] = [size] + [
                f"{self.value[f'offsetof({name}, {field})']}: {text}"
                for field, text in fields.items()
                if field != "reserved"
            ]
        return listing


def cpp_listing():
    def signature(head):
        return re.sub(r"\[\[nodiscard]] |inline |(?<=\)) (noexcept )?: .*", "", head)

    listing = {}
    for namespace, contents in _declarations(_preprocess("c++", "*.hpp")):
        functions = listing.setdefault(namespace, [])
        for head, body in _declarations(contents):
            if not head.startswith(("class", "struct")):
                functions.append(signature(head))
                continue
            public = body.partition("private:")[0].replace("public:", "")
            kind, name = head.split(" ", 1)
            heading = f"{kind} {namespace.split()[1]}::{name}"
            listing[heading] = [signature(member) for member, _ in _declarations(public)]
    return listing


def rust_listing():
    """The crate, but for `sys`, which its own test holds to the C headers."""
    listing = {"exports": []}
    for path in sorted((ROOT / "bindings/rust/src").glob("*.rs")):
        for head, body in _declarations(re.sub(r"//.*", "", path.read_text())):
            derived = re.findall(r"\w+", "".join(re.findall(r"derive\((.*?)\)", head)))
            head = re.sub(r"#\[(derive|allow)\(.*?\)] |\((?!pub ).*\)$", "", head)
            members = [each for each, _ in _declarations(body, ",;")]
            public = [each for each in members if each.startswith("pub ")]
            if head.startswith(("pub use", "pub mod")):
                listing["exports"] += members or re.findall(r"\w+$", head)
            elif re.match(r"(unsafe )?impl", head):
                if public or " for " in head:
                    listing.setdefault(head, []).extend(public)
            elif re.search(r"\bpub ", head):
                variants = (
                    f"{name} {{ {' '.join(fields.split())} }}" if fields else name
                    for name, fields in _declarations(body, ",;")
                )
                facts = public if "struct" in head else list(variants)
                if facts and "non_exhaustive" not in head:
                    facts.append(f"has {len(facts)} members")
                listing[head] = facts + [f"is {trait}" for trait in derived]
    return listing
