"""A folder of src/ uses only itself and the folders below it."""

import re

import pytest
from support import CHECKOUT

pytestmark = pytest.mark.backends("executor")

# From the top.
LAYERS = "api export ops backends/cpu backends/xla diagnostics runtime padding tensor ir base".split()  # noqa: SIM905

COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.S)
INCLUDE = re.compile(r'^\s*#\s*include\s*["<](.*?)[">]', re.M)
# A function with a body or a variable, at the start of a line, that other files can link to.
DEFINITION = re.compile(
    r"^(?!static|extern|typedef|struct \w+[; ]+[{\n])"
    r"\w[\w *]*?\b(lz_\w+)(?:\([^;{]*\) \{|(?:\[.*\])?(?: =|;))",
    re.M,
)


def layer_of(path):
    return next((layer for layer in LAYERS if path.startswith(f"{layer}/")), None)


def is_above(other, path):
    return layer_of(other) is not None and LAYERS.index(layer_of(other)) < LAYERS.index(layer_of(path))


def code_of(text):
    return COMMENT_OR_LITERAL.sub("", text)


def definitions(sources):
    return {name: path for path, text in sources.items() for name in DEFINITION.findall(code_of(text))}


def upward_includes(sources):
    return [
        f"{path} includes {header}"
        for path, text in sources.items()
        for header in INCLUDE.findall(text)
        if is_above(header, path) or ".." in header
    ]


def upward_uses(sources):
    """Including is not the only way up: every folder sees lazuli.h, and any file can declare a name."""
    defined = definitions(sources)
    return [
        f"{path} uses {name} of {defined[name]}"
        for path, text in sources.items()
        for name in sorted(set(re.findall(r"\blz_\w+", code_of(text))) & set(defined))
        if is_above(defined[name], path)
    ]


@pytest.fixture(scope="module")
def sources():
    root = CHECKOUT / "src"
    return {
        str(path.relative_to(root)): path.read_text()
        for path in root.rglob("*")
        if path.suffix in (".c", ".h", ".inc")
    }


def test_every_file_is_in_a_layer(sources):
    assert {layer_of(path) for path in sources} == set(LAYERS)


def test_no_folder_includes_one_above_it(sources):
    assert upward_includes(sources) == []


def test_no_folder_calls_one_above_it(sources):
    assert upward_uses(sources) == []


def test_only_one_folder_knows_pjrt(sources):
    def users(pattern):
        return {
            path
            for path, text in sources.items()
            if any(re.search(pattern, name) for name in INCLUDE.findall(text))
        }

    direct = users(r"pjrt_c_api")
    assert direct and [path for path in direct if not path.startswith("backends/xla/pjrt/")] == []
    typed = [path for path, text in sources.items() if re.search(r"\bPJRT_[A-Z][a-z]", code_of(text))]
    assert [path for path in typed if not path.startswith("backends/xla/pjrt/")] == []
    assert [path for path in users(r"^backends/xla/pjrt/") if layer_of(path) != "backends/xla"] == []


def test_the_public_functions_are_defined_in_api_or_are_bases_own(sources):
    public = re.findall(
        r"^LZ_API [^(;]*?\b(lz_\w+)\(", code_of((CHECKOUT / "include/lazuli.h").read_text()), re.M
    )
    defined = definitions(sources)
    assert public
    assert {
        name: defined.get(name) for name in public if layer_of(defined.get(name, "")) not in ("api", "base")
    } == {}


def test_each_way_up_is_found():
    sources = {
        "ops/a.c": '#include "ir/b.h"\nint lz_count = 0;\n'
        "const char *lz_name(int a,\n    int b) {\n  return lz_low();\n}",
        "ir/b.c": '#include "ops/a.h"\nextern int lz_count;\nint lz_low(void) { return lz_name(1, 2); }',
        "base/c.c": '// As lz_low does.\nstatic const char *text = "lz_name";',
    }
    assert upward_includes(sources) == ["ir/b.c includes ops/a.h"]
    assert upward_uses(sources) == ["ir/b.c uses lz_count of ops/a.c", "ir/b.c uses lz_name of ops/a.c"]
