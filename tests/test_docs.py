"""The manual points only at things that exist."""

import re

import pytest

from tests.support.engines import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """The file and the anchor of each relative link."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


@each_page
def test_source_files_and_benchmarks_that_are_named_exist(page):
    text = page.read_text()
    paths = re.findall(r"`((?:octavo|deployments|kernels|tests|benchmarks)/[a-z0-9_/.]*)`", text)
    modules = re.findall(r"python -m (benchmarks\.[\w.]*\w)", text)
    paths += [module.replace(".", "/") + ".py" for module in modules]
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_the_readme_lists_every_page():
    assert set(ROOT.glob("docs/**/*.md")) <= {path for path, _ in links(ROOT / "README.md")}
