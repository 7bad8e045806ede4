"""The manual's code runs and prints what it says, and its links lead somewhere."""

import contextlib
import io
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import guard_calls
import kvcanary

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


# Some pages start from things that the reader has. These supply them, and then check what the page did.


@contextlib.contextmanager
def a_tree():
    guard, turns = kvcanary.Guard({"k": torch.randn(2, 4, 8)}), iter(range(300, -1, -1))
    guard.record(guard_calls.prefill("cpu", [1], 4))
    leaf = SimpleNamespace(value=torch.arange(4, 8), key=range(100, 104), children={})
    root, pool = SimpleNamespace(value=[], children={100: leaf}), SimpleNamespace(req_to_token=leaf.value)
    serving = type("Serving", (), {"__bool__": lambda self: next(turns) > 0})()
    yield {
        "radix_cache": SimpleNamespace(root_node=root, req_to_token_pool=pool),
        "guard": guard,
        "serving": serving,
        "run_one_step": lambda: None,
    }
    assert (guard.stats().slots_checked, guard.stats().violations_found) == (4, 0)


@contextlib.contextmanager
def a_model():
    from integrations.transformers import harness

    model, configs = harness.tiny_model("llama", torch.device("cpu")), harness.configs()
    with pytest.MonkeyPatch.context() as patch:
        generate = model.generate_batch
        patch.setattr(model, "generate_batch", lambda prompts: generate(prompts, **configs))
        names = {"model": model, "prompts": [harness.prompt(9, seed=0)]}
        yield names
    assert len(names["results"]) == 1
    assert names["guard"].stats().slots_checked > 0


@contextlib.contextmanager
def a_server():
    from consistency.loopback import serve
    from consistency.toy_engine import ToyEngine

    with serve(ToyEngine()) as url:
        names = {
            "server_url": url,
            "system_prompt": "Answer in one short sentence. " * 4,
            "questions": [" Why?", " How?"],
        }
        yield names
        names["test_cache"](url)
    assert names["report"].turns


GIVEN = {"sweep.md": a_tree, "transformers.md": a_model, "check.md": a_server}


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with GIVEN.get(page, lambda: contextlib.nullcontext({}))() as names:
        for block in blocks(page, "python"):
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(block, page, "exec"), names)
            if promised := re.findall(r"^print\(.*\n# (.*)", block, re.MULTILINE):
                assert printed.getvalue().splitlines() == promised


@pytest.mark.parametrize("page", pages_with("cpp"))
def test_cpp_examples(page, tmp_path):
    package = Path(kvcanary._native.__file__).parent
    for block in blocks(page, "cpp"):
        lines = block.splitlines()
        includes = [line for line in lines if line.startswith("#include")]
        body = [line for line in lines if line not in includes]
        (tmp_path / "example.cpp").write_text("\n".join([*includes, "int main() {", *body, "}"]))
        flags = ["-std=c++20", f"-I{package}/include", f"-L{package}/lib", f"-Wl,-rpath,{package}/lib"]
        subprocess.run(
            ["c++", *flags, "example.cpp", "-lkvcanary", "-o", "example"], cwd=tmp_path, check=True
        )
        subprocess.run([tmp_path / "example"], check=True)


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, heading in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```", "", PAGES[page].read_text(), flags=re.DOTALL)
    ):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/(\w+\.md)\)", PAGES["README.md"].read_text())) == set(PAGES) - {
        "README.md"
    }
