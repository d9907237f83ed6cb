"""The Python blocks of each page run in order, and print what the page shows.

A `text` block right after a Python block is its output. Without one it prints nothing.
"""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import emaopt

ROOT = Path(__file__).parents[2]
BLOCK_PATTERN = re.compile(
    r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE
)
BLOCKS_BY_PAGE = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := BLOCK_PATTERN.findall(page.read_text(encoding="utf-8")))
}


@pytest.mark.usefixtures("figures")
@pytest.mark.parametrize("name", BLOCKS_BY_PAGE)
def test_code_blocks_print_the_documented_output(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code, expected_output in BLOCKS_BY_PAGE[name]:
        assert not re.search(r"  # [-\[\d]", code), "show results in a text block"
        exec(compile(code, name, "exec"), namespace)
        assert capsys.readouterr().out == expected_output


def test_api_reference_lists_every_public_name():
    pages = "".join(x.read_text(encoding="utf-8") for x in ROOT.glob("docs/api/*.md"))
    documented_names = set(re.findall(r"^::: emaopt\.(\w+)", pages, re.M))
    assert documented_names >= set(emaopt.__all__)


def test_doctests_of_run_methods_pass():
    """pytest skips these, since a method's `__module__` is not that of its class."""
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    for name, method in inspect.getmembers(emaopt.posthoc.Run, inspect.isfunction):
        for test in finder.find(method, name, globs=method.__globals__):
            runner.run(test)
    failed_count, attempted_count = runner.summarize()
    assert failed_count == 0
    assert attempted_count > 0
