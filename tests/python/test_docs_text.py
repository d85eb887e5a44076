"""The links, paths, names and signatures in the docs' text."""

import ast
import contextlib
import functools
import importlib
import inspect
import re

import python_api
from manual import PAGES, ROOT, SOURCE_FOLDERS, each, source_files, source_words

each_page = each("page", PAGES)


def anchors_of(page):
    """As GitHub makes them."""
    plain = [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in page.headings]
    repeats = (plain[:i].count(name) for i, name in enumerate(plain))
    return {f"{name}-{n}" if n else name for name, n in zip(plain, repeats, strict=True)}


ANCHORS = {page.path: anchors_of(page) for page in PAGES}


def target_of(page, link):
    path, _, anchor = link.partition("#")
    return ((page.path.parent / path).resolve() if path else page.path), anchor


@each_page
def test_links_resolve(page):
    def resolves(link):
        path, anchor = target_of(page, link)
        return anchor in ANCHORS.get(path, ()) if anchor else path.exists()

    assert [link for link in page.links if "://" not in link and not resolves(link)] == []


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    linked = {target_of(readme, link)[0] for link in readme.links}
    assert [str(page) for page in others if page.path not in linked] == []


@each_page
def test_source_files_exist(page):
    """A path may leave out its first folders, and have a `*`."""
    paths = {ROOT, *source_files(), *(up for path in source_files() for up in path.parents)}
    folders = "|".join(SOURCE_FOLDERS)
    looks_like_one = rf"(({folders})/[\w/*.]*|[\w/*.]+\.(h|hpp|cuh|cu|cpp|wgsl|rs|py))"
    theirs = {"c_api.h", "dlpack.h"}
    named = {span for span in page.spans if re.fullmatch(looks_like_one, span)} - theirs
    patterns = {name: f"*{name}" if name[0] == "." else name for name in named}
    assert [name for name in named if not any(path.match(patterns[name]) for path in paths)] == []


@each_page
def test_constants_functions_and_kernels_exist(page):
    # Macros name these after an instruction set, which this build may lack.
    kernels = {
        f"cpu_{isa}{form}"
        for isa in ("avx512", "avx2", "neon", "baseline", "lanes16")
        for form in ("", "_recurrent", "_wide", "_chunked")
    }
    text = " ".join([*page.spans, *(block.code for block in page.blocks if block.language == "sh")])
    names = re.findall(r"(?<![\w*])(?:dk|DK|DELTAKERN|cpu|cuda|webgpu)_\w*[^\W_](?![\w<*])", text)
    assert {*names} - source_words() - kernels == set()


def importable_modules():
    for name in python_api.public_modules():
        with contextlib.suppress(ImportError):  # An extra that is not installed.
            yield importlib.import_module(name)


@functools.cache
def public_names():
    """Pairs of a whole name and its object, for classes' members too."""
    pairs = []
    for module in importable_modules():
        pairs.append((module.__name__, module))
        for name in getattr(module, "__all__", ()):
            whole, value = f"{module.__name__}.{name}", getattr(module, name)
            members = dir(value) if inspect.isclass(value) else ()
            pairs += [(whole, value), *((f"{whole}.{m}", getattr(value, m, None)) for m in members)]
    return pairs


def parameters_of(value):
    """The defaults by name: of a function, or of each way to call a class or its instance."""
    for function in filter(callable, (value, getattr(value, "forward", None))):
        parameters = inspect.signature(function).parameters.values()
        yield {
            "**" if each.kind == each.VAR_KEYWORD else each.name: each.default
            for each in parameters
            if each.name != "self"
        }


def cpp_parameters_of(name):
    for header in ROOT.glob("include/deltakern/*.hpp"):
        for found in re.findall(rf"[\w>&*] {name}\(([^)]*)\)", header.read_text(encoding="utf-8")):
            yield dict.fromkeys(re.findall(r"(\w+)(?: =[^,]*)?(?:,|$)", found))


def fits(call, parameters):
    """Arguments that are names must be the parameters' own, and `None` must be the default."""
    names = [*parameters]
    given = [argument for argument in call.args if ast.unparse(argument) != "..."]
    for position, argument in enumerate(given):
        expected = names[position : position + 1] if given == call.args else names
        if not expected or (isinstance(argument, ast.Name) and argument.id not in expected):
            return False
    for keyword in call.keywords:
        if keyword.arg not in parameters and "**" not in parameters:
            return False
        if ast.unparse(keyword.value) == "None" and parameters.get(keyword.arg) is not None:
            return False
    return True


def calls_in(spans):
    for span in spans:
        try:
            node = ast.parse(re.sub(r"=(?=[,)])", "=...", span), mode="eval").body
        except SyntaxError:
            continue
        if isinstance(node, ast.Call):
            yield span, node


def wrong_calls(spans):
    """Those that fit no public function of their name. Another library's need only be known."""
    for span, call in calls_in(spans):
        name = ast.unparse(call.func)
        meant = [value for whole, value in public_names() if f".{whole}".endswith(f".{name}")]
        signatures = [*cpp_parameters_of(name), *(p for f in meant for p in parameters_of(f))]
        if signatures:
            if not any(fits(call, parameters) for parameters in signatures):
                yield span
        elif name.startswith("deltakern.") or name.rpartition(".")[2] not in source_words():
            yield span


@each_page
def test_names_and_signatures_are_the_real_ones(page):
    dotted = {span for span in page.spans if re.fullmatch(r"deltakern(\.(?!h$|hpp$)\w+)+", span)}
    assert dotted - {name for name, _ in public_names()} == set()
    assert list(wrong_calls(page.spans)) == []


def test_a_stale_signature_is_noticed():
    stale = ["delta_rule(k, q, v)", "delta_rule(..., no_such=1)", "deltakern.no_such()"]
    stale += ["delta_rule(..., final_state=None)", "set_offset(no_such)", "no_such_function()"]
    assert list(wrong_calls([*stale, "delta_rule(q, k, v, g=None)"])) == stale
