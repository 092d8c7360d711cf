import re
import sys
from pathlib import Path

from support.processes import run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_in(page, label="python"):
    return "\n".join(re.findall(rf"(?ms)^```{label}\n(.*?)^```", page.read_text()))


def needs_torchvision(page):
    """Such a page runs in tests/integrations/vision."""
    return "torchvision" in python_in(page) and page.name != "integrations.md"


def run_page(page, folder):
    """Runs the page's Python blocks as one program."""
    assert python_in(page)
    run([sys.executable, "-c", python_in(page)], cwd=folder)
