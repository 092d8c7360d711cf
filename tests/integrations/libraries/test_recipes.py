from support.docs import ROOT, run_page


def test_the_recipes_run(tmp_path):
    run_page(ROOT / "docs" / "integrations.md", tmp_path)
