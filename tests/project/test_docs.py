import doctest
import enum
import importlib
import inspect
import json
import re

import numpy as np
import pytest
from PIL import Image
from support import REPO, encode, photo, run_script, tar_with

import shmloader

PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", *sorted((REPO / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]

# Runs the example in its argument. Its last line of output maps each line number to what that
# line printed first.
RECORDER = """
import io, json, sys

printed = {}

def record(*values, **options):
    text = io.StringIO()
    print(*values, **options, file=text)
    printed.setdefault(sys._getframe(1).f_lineno, text.getvalue().rstrip())

exec(sys.argv[1], {"__name__": "__main__", "print": record})
print(json.dumps(printed))
"""


@pytest.fixture
def data(tmp_path, monkeypatch):
    for folder in ("train/cat", "images", "masks"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/shards").mkdir()
    for shard in range(2):
        members = [
            (f"{number}.{extension}", content)
            for number in range(3 * shard, 3 * shard + 3)
            for extension, content in {
                "cls": b"%d" % number,
                "jpg": encode(photo(80, 70, number), "JPEG"),
                "json": b'{"width": 80}',
                "txt": b"a photo",
            }.items()
        ]
        tar_with(tmp_path / f"data/shards/train-{shard:03}.tar", members)
    for number in range(5):
        photo(80, 70, number).save(f"data/train/cat/{number}.jpg")
        mask = np.random.default_rng(number).integers(0, 2, (5, 6), np.uint8)
        mask = mask.repeat(16, 0).repeat(16, 1)
        Image.fromarray(mask).save(f"data/masks/{number}.png")
        Image.fromarray(255 * mask).save(f"data/images/{number}.jpg")


@pytest.mark.parametrize("code", EXAMPLES)
@pytest.mark.slow
def test_an_example_prints_what_it_states(code, data):
    if "import torch" in code:
        pytest.importorskip("torchvision")
    printed = json.loads(run_script(RECORDER, code).splitlines()[-1])
    stated = {
        str(number): line.partition("  # prints ")[2]
        for number, line in enumerate(code.splitlines(), start=1)
        if "  # prints " in line
    }
    assert printed
    assert {number: printed.get(number) for number in stated} == stated


@pytest.mark.parametrize("backend", ["process", "thread"])
@pytest.mark.slow
def test_the_examples_masks_match_their_images(data, backend):
    [code] = [example.values[0] for example in EXAMPLES if "class Segmented" in example.values[0]]
    check = f"""
for _ in range(3):
    for images, masks in DataLoader(Segmented(), backend={backend!r}):
        assert ((images[:, 0] > 0.5) == masks).mean() > 0.95
"""
    run_script(code + check)


PUBLIC = ["shmloader", "shmloader.transforms", "shmloader.torch"]


@pytest.mark.slow
@pytest.mark.parametrize("module", PUBLIC)
def test_help_gives_the_arguments_and_an_example_that_runs(module, data):
    if module == "shmloader.torch":
        pytest.importorskip("torch")
    module = importlib.import_module(module)
    for value in filter(callable, map(vars(module).get, module.__all__)):
        [examples] = doctest.DocTestFinder(recurse=False).find(value, globs={})
        failed, tried = doctest.DocTestRunner().run(examples)
        assert tried and not failed, value
        if isinstance(value, type) and issubclass(value, Exception | enum.Enum):
            continue
        names = inspect.signature(value.__init__ if isinstance(value, type) else value).parameters
        assert [
            n for n in names.keys() - {"self", "args", "kwargs"} if n not in value.__doc__
        ] == []
        assert "Raises:" in value.__doc__ or value is shmloader.Stats, value
        ours = (m for n, m in inspect.getmembers(value) if n[0] != "_" and inspect.isfunction(m))
        assert [m for m in ours if m.__module__.startswith("shmloader") and not m.__doc__] == []


def test_the_manual_has_every_public_name_and_flag():
    manual = " ".join(page.read_text() for page in PAGES)
    names = {*shmloader.__all__, *shmloader.transforms.__all__}
    for module in (shmloader, shmloader.transforms):
        for value in filter(callable, map(vars(module).get, module.__all__)):
            if not (isinstance(value, type) and issubclass(value, Exception | enum.Enum)):
                names |= {*inspect.signature(value).parameters, *dir(value)}
    for path in [REPO / "train.py", *REPO.glob("shmloader/cli/*.py")]:
        names |= set(re.findall(r'"(--[a-z-]+)",', path.read_text()))
    public = sorted(name for name in names if not name.startswith("_"))
    assert [name for name in public if not re.search(rf"(?<![\w-]){name}\b", manual)] == []


def anchors(page):
    """Return the anchors that GitHub makes from a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^):]+)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(link, page)] == []
