"""The documentation's Python examples, its links and the generated settings page."""

import re
import runpy
import types
from pathlib import Path

import pytest
import typer

from recloop.bench.cli.main import app
from recloop.bench.datasets.synthetic_clicks import write_click_log
from recloop.core.settings import flatten_settings
from recloop.sparse import TrainSettings

ROOT = Path(__file__).parent.parent
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")])
SETTINGS_PAGE = ROOT / "docs/settings.md"
generator = types.SimpleNamespace(**runpy.run_path(str(ROOT / "tools/generate-settings-docs")))


def get_page_id(page):
    return str(page.relative_to(ROOT))


def extract_python_code(page):
    """Return the page's Python blocks as one program, since later blocks use earlier names."""
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def read_without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(extract_python_code, PAGES)), ids=get_page_id)
def test_python_examples_run_and_print_output(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_click_log(tmp_path / "clicks.csv", 2000, seed=0)
    exec(extract_python_code(page), {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=get_page_id)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", read_without_code_blocks(page))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in get_anchors(target), (path, anchor)


def test_settings_page_matches_generator_output():
    assert SETTINGS_PAGE.read_text("utf-8") == generator.render_page(), (
        "docs/settings.md is out of date; run `uv run tools/generate-settings-docs`"
    )


def test_settings_page_lists_every_key():
    documented_keys = re.findall(r"^\| `([\w.]+)`", SETTINGS_PAGE.read_text(), re.MULTILINE)
    # `flatten_settings` omits the keys whose default is an empty dict.
    empty_dict_keys = {
        "data.lists",
        "data.shared",
        "embeddings.widths",
        "model.options",
        "sharding.kinds",
    }
    expected_keys = set(flatten_settings(TrainSettings().model_dump())) | empty_dict_keys
    assert set(documented_keys) == expected_keys


def test_settings_page_flags_match_train_command():
    command = typer.main.get_command(app).commands["train"]
    command_flags = {
        flag
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("--")
    }
    flags_without_key = {"--out", "--valid", "--config", "--set", "--json"}
    flag_cells = re.findall(r"^\| `[\w.]+` \| (`--[^|]*)", SETTINGS_PAGE.read_text(), re.MULTILINE)
    documented_flags = set(re.findall(r"--[a-z-]+", " ".join(flag_cells)))
    assert documented_flags == command_flags - flags_without_key
