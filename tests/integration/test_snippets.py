"""The manual's Python blocks run, and the names that its API pages list exist.

A Python block is a whole program, which runs on two ranks. A comment on the line before a block
changes that:

    <!-- fragment -->              The block is only compiled, and its `bps.` names are looked up.
    <!-- run with NAME=VALUE -->   The program needs that environment variable.
    <!-- output -->                A text block, whose lines the program before it must print.

Importing a framework costs more than any of the programs, so they share one job for each framework.
"""

import re
import sys
from dataclasses import dataclass, field

import pytest
from jobs import BPS, ROOT, Process
from needs import mxnet_python

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted({*DOCS.rglob("*.md")} - {*DOCS.glob("internals/*")})]
PLUGINS = ["numpy", "torch", "tensorflow", "keras", "jax", "mxnet"]
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w+)\n(.*?)^```$", re.M | re.S)

# Runs each program as a script, in a job of its own.
RUNNER = """
import runpy, sys
import byteps_like.numpy
for program in sys.argv[1:]:
    runpy.run_path(program, run_name="__main__")
    byteps_like.numpy.shutdown()
    sys.stdout.write(f"finished {program}\\n")
"""


@dataclass
class Snippet:
    origin: str  # The page and the line, as in "guides-pytorch-10".
    source: str
    is_fragment: bool = False
    variable: str = ""  # NAME=VALUE
    output: list[str] = field(default_factory=list)

    @property
    def plugin(self):
        """The plugin that it imports as `bps`. A snippet without one is for torch.distributed."""
        found = re.search(r"^import byteps_like\.(\w+) as bps$", self.source, re.M)
        return found[1] if found else "torch"

    @property
    def framework(self):
        return "tensorflow" if self.plugin == "keras" else self.plugin

    @property
    def program(self):
        """What the ranks run. For a fragment, that only looks up its `bps.` names."""
        if not self.is_fragment:
            return self.source
        names = re.findall(r"\bbps(?:\.\w+)+", self.source)
        return "\n".join([f"import byteps_like.{self.plugin} as bps", *names])


def snippets_of(page):
    text, snippets = page.read_text(), []
    for block in BLOCK.finditer(text):
        comment, language, body = block.groups("")
        line = text.count("\n", 0, block.start(3))
        if language == "python":
            assert re.fullmatch(r"|fragment|run with \w+=\S+", comment), f"{page}:{line}"
            snippet = Snippet(f"{page.parent.name}-{page.stem}-{line}", body, comment == "fragment")
            snippet.variable = comment.partition("run with ")[2]
            snippets.append(snippet)
        elif comment == "output":
            snippets[-1].output = body.splitlines()
    return snippets


def listed_names(plugin):
    """Returns a fragment that uses each name in the tables of the plugin's API pages."""
    pages = [DOCS / f"reference/api/{name}.md" for name in ("index", plugin)]
    cells = [cell for page in pages for cell in re.findall(r"\| (`.*) \|", page.read_text())]
    names = [f"bps.{name}" for name in re.findall(r"`([\w.]+)`", " ".join(cells))]
    assert "bps.init" in names and "bps.allreduce" in names
    source = "\n".join([f"import byteps_like.{plugin} as bps", *names])
    return Snippet(f"api-{plugin}", source, is_fragment=True)


SNIPPETS = [snippet for page in PAGES for snippet in snippets_of(page)]
SNIPPETS += map(listed_names, PLUGINS)
JOBS = sorted({(snippet.framework, snippet.variable) for snippet in SNIPPETS})


def test_every_python_block_is_found_and_compiles():
    blocks = sum(page.read_text().count("```python") for page in PAGES)
    assert len(SNIPPETS) - len(PLUGINS) == blocks > 0
    for snippet in SNIPPETS:
        compile(snippet.source, snippet.origin, "exec")


@pytest.mark.parametrize(
    ("framework", "variable"), JOBS, ids=["-".join(filter(None, job)) for job in JOBS]
)
def test_the_programs_run_on_two_ranks(framework, variable, tmp_path):
    batch = {
        tmp_path / f"{snippet.origin}.py": snippet
        for snippet in SNIPPETS
        if (snippet.framework, snippet.variable) == (framework, variable)
    }
    for file, snippet in batch.items():
        file.write_text(snippet.program)
    python = mxnet_python() if framework == "mxnet" else sys.executable
    variables = dict([variable.split("=")]) if variable else {}

    with Process([BPS, "run", "-np", 2, python, "-c", RUNNER, *batch], variables) as job:
        output = job.succeed()

    for file, snippet in batch.items():
        assert output.count(f"finished {file}\n") == 2, output
        assert [line for line in snippet.output if line not in output] == [], output
