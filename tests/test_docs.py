"""Every Python example in the docs runs, and every link to a file of the project resolves."""

import re
from pathlib import Path

import pytest

from tests.integrations import mock_hub

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if read_examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    import timm

    # The README asks for pretrained weights, which the tests never download.
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *a, **k: create_model(*a, **k | {"pretrained": False}))
    monkeypatch.chdir(tmp_path)
    namespace = {}
    with mock_hub.serve_mock_hub(monkeypatch, tmp_path / "hub-cache"):
        for example in read_examples(page):
            exec(compile(example, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert not [target for target in targets if not (page.parent / target).exists()]
