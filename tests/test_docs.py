"""Every Python block of the manual runs, each page in one namespace. `<!-- not run -->` before one only compiles it."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"(?P<skip><!-- not run -->\s*)?^ *```python\n(?P<code>.*?)^ *```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text("utf-8")
]


def run_examples(page):
    """Return how many blocks there were."""
    text, namespace = page.read_text("utf-8"), {"__name__": page.stem}
    blocks = list(BLOCK.finditer(text))
    for block in blocks:
        # Blank lines in front make a traceback point at the page's own line.
        source = "\n" * text.count("\n", 0, block.start("code")) + textwrap.dedent(block["code"])
        code = compile(source, str(page), "exec")
        if not block["skip"]:
            exec(code, namespace)
    return len(blocks)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples(page) == page.read_text("utf-8").count("```python")


def test_blocks_share_names_and_one_that_is_not_run_must_still_parse(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n<!-- not run -->\n```python\nabsent\n```\n```python\n1 / x\n```\n")
    with pytest.raises(ZeroDivisionError):
        run_examples(page)
    page.write_text("<!-- not run -->\n\n```python\n(\n```\n")
    with pytest.raises(SyntaxError):
        run_examples(page)
