"""Runs the manual's ```python blocks, with a separate namespace for each page."""

import re
import runpy
from pathlib import Path

import pytest
import storm_fast as sf

ROOT = Path(__file__).parents[2]
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CODE_BY_PAGE = {
    page.name: code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (code := "\n".join(CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))))
}


@pytest.mark.parametrize("page", CODE_BY_PAGE)
def test_page_examples_run(page, tmp_path, monkeypatch, request):
    if "import cupy" in CODE_BY_PAGE[page]:
        request.getfixturevalue("cupy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    script = tmp_path / "page.py"
    script.write_text(CODE_BY_PAGE[page], encoding="utf-8")
    assert runpy.run_path(str(script))


def test_api_reference_lists_every_public_name():
    documented_names = re.findall(
        r"^::: storm_fast\.([^_\W]\w*)", (ROOT / "docs/api.md").read_text("utf-8"), re.M
    )
    assert set(documented_names) == {name for name in dir(sf) if not name.startswith("_")}


def test_readme_links_to_every_page():
    linked_pages = re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text("utf-8"))
    assert set(linked_pages) == {page.name for page in ROOT.glob("docs/*.md")}
