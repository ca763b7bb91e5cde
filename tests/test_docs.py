import re

import pytest
from support import REPO, photo, run_script

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, tmp_path, monkeypatch):
    if "import torch" in code:
        pytest.importorskip("torchvision")
    (tmp_path / "data/train/cat").mkdir(parents=True)
    for number in range(5):
        photo(80, 70, number).save(tmp_path / f"data/train/cat/{number}.jpg")
    monkeypatch.chdir(tmp_path)
    assert run_script(code).strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
