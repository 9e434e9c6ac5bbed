"""The manual's links lead somewhere, and the architecture page's line counts are near the truth."""

import re

import pytest

from tests.test_utils import REPO

ARCHITECTURE = (REPO / "docs/architecture.md").read_text()


def lines_of(paths):
    return sum(len(path.read_text().splitlines()) for path in paths)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [REPO / "README.md", *REPO.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors_of(target), (page.name, file, anchor)


def test_the_line_counts_are_within_a_tenth():
    rows = re.findall(r"^\| (`.*`) \| (\d+) \|", ARCHITECTURE, re.MULTILINE)
    assert rows
    for files, stated in rows:
        paths = [REPO / name for name in re.findall(r"`(.*?)`", files)]
        assert lines_of(paths) == pytest.approx(int(stated), rel=0.1), files

    source = [REPO / "train.py", *REPO.glob("finetune/**/*.py"), *REPO.glob("model/**/*.py")]
    stated = re.search(r"All the source has about ([\d,]+)", ARCHITECTURE)[1]
    assert lines_of(source) == pytest.approx(int(stated.replace(",", "")), rel=0.1)
