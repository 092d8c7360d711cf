import re
import sys

import pytest

import shmloader
from support.docs import PAGES, ROOT, needs_torchvision, python_in, run_page
from support.processes import run

RUNNABLE = [page for page in PAGES if python_in(page) and page.name != "integrations.md"]
RUNNABLE = [page for page in RUNNABLE if not needs_torchvision(page)]


@pytest.mark.long
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_reference_has_every_public_name():
    titles = " ".join(re.findall(r"(?m)^## .*", (ROOT / "docs" / "api.md").read_text()))
    assert [name for name in shmloader.__all__ if name not in titles] == []


@pytest.mark.long
def test_one_view_is_read_for_each_batch():
    lines = run([sys.executable, ROOT / "examples" / "one_view_per_batch.py"]).stdout.splitlines()
    assert len(lines) == 6
    assert all(re.fullmatch(r"view (\d): mean \1\.0", line) for line in lines)


@pytest.mark.long
def test_the_demo_shows_stock_failing_and_shmloader_finishing():
    out = run([sys.executable, ROOT / "examples" / "demo.py"]).stdout
    assert re.search(r"stock: .* failed after.*\n.*(ancdata|open files)", out)
    assert re.search(r"shmloader: .* kept all 400 batches", out)
