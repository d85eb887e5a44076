"""Runs the docs' code samples. docs/development.md lists their kinds."""

import os
import re
import socket
import textwrap
from pathlib import Path

import pytest

import deltakern.transformers
from manual import BLOCKS, PAGES, ROOT, blocks_of, each, run
from ranks import CONTEXT, LOOPBACK, PATIENCE

pytestmark = pytest.mark.filterwarnings("error::deltakern.FallbackWarning")

PRINTING = {"python", "python needs", "c", "cpp"}
KINDS = PRINTING | {"python ranks", "cmake", "excerpt", "text", "sh"}
ON_THE_CPU = 'device = "cpu"'
COMPILERS = {"c": ("CC", "cc", "-std=c99"), "cpp": ("CXX", "c++", "-std=c++17")}


def test_every_block_is_of_a_kind_that_is_tested():
    assert {str(block): block.kind for block in BLOCKS if block.kind not in KINDS} == {}
    assert [str(block) for block in BLOCKS if block.output and block.kind not in PRINTING] == []
    assert {block.kind for block in BLOCKS} >= {"python", "c", "cpp", "sh"}


def execute(block, names, device="cpu"):
    code = block.code.replace(ON_THE_CPU, f'device = "{device}"')
    exec(compile("\n" * block.line + code, block.page, "exec"), names)  # Tracebacks show the page.


@pytest.fixture
def run_python(readers_folder, capsys):
    def run_blocks(blocks, device="cpu"):
        names = {"__name__": "__main__"}
        for block in blocks:
            if "import jax" in block.code:
                import jax_cases  # noqa: F401 (It sets JAX up, or skips.)
            capsys.readouterr()
            execute(block, names, device)
            assert block.output in (None, capsys.readouterr().out), block

    yield run_blocks
    deltakern.transformers.unpatch()


@each("page", [page for page in PAGES if blocks_of("python", page=page)])
def test_python(page, run_python):
    run_python(blocks_of("python", page=page))


@each("page", [page for page in PAGES if any(ON_THE_CPU in block.code for block in page.blocks)])
def test_python_on_a_card(page, cuda, run_python, launches):
    run_python(blocks_of("python", page=page), cuda)
    assert any(kernel.launches for kernel in deltakern.kernels() if kernel.backend == "cuda")


@each("block", blocks_of("python needs"))
def test_python_that_needs_more(block, run_python):
    needed = block.options["needs"]
    if needed != "webgpu":
        pytest.importorskip(needed, reason=f"needs {needed}", exc_type=ImportError)
    elif not os.environ.get("DELTAKERN_WEBGPU_ADAPTER"):
        pytest.skip("DELTAKERN_WEBGPU_ADAPTER names no adapter to test")
    run_python([block])


def execute_as_rank(block, rank, port):
    os.environ.update(LOOPBACK, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=block.options["ranks"])
    execute(block, {"__name__": "__main__"})


@each("block", blocks_of("python ranks"))
def test_python_on_several_ranks(block):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = [
        CONTEXT.Process(target=execute_as_rank, args=(block, rank, port), daemon=True)
        for rank in range(int(block.options["ranks"]))
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(PATIENCE)
        process.kill()
    assert {process.exitcode for process in processes} == {0}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Where the library is installed."""
    if not (build := os.environ.get("DELTAKERN_BUILD")):
        pytest.skip("DELTAKERN_BUILD names no CMake build of the library")
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", ROOT / build, "--component", "library", "--prefix", folder)
    return folder


@each("block", blocks_of(*COMPILERS))
def test_c_and_cpp(block, prefix, readers_folder):
    variable, compiler, standard = COMPILERS[block.language]
    source = Path(f"main.{block.language}")
    source.write_text(f'#line {block.line + 1} "{block.page}"\n{block.code}', encoding="utf-8")
    (library,) = prefix.glob("**/libdeltakern.so")
    flags = [standard, "-Wall", "-Werror", f"-I{prefix}/include", f"-Wl,-rpath,{library.parent}"]
    run(os.environ.get(variable, compiler), *flags, source, library, "-o", "main")
    printed = run("./main")
    assert block.output in (None, printed)


@each("block", blocks_of("cmake"))
def test_cmake(block, prefix, tmp_path):
    """It is a whole project, which makes `main` of main.c."""
    program = blocks_of("c")[0]
    (tmp_path / "CMakeLists.txt").write_text(block.code, encoding="utf-8")
    (tmp_path / "main.c").write_text(program.code, encoding="utf-8")
    run("cmake", "-G", "Ninja", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert run(tmp_path / "build" / "main") == program.output


@each("block", blocks_of("excerpt"))
def test_an_excerpt_is_lines_of_its_file(block):
    text = (ROOT / block.options["from"]).read_text(encoding="utf-8")
    indents = set(re.findall(r"^ *", text, re.MULTILINE))
    assert any(textwrap.indent(block.code, indent) in text for indent in indents)
