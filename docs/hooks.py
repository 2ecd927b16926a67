"""MkDocs hooks: they add the pages that live outside this folder, and an API reference of every public name."""

import importlib
import pkgutil
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
OUTSIDE = {
    "index.md": "README.md",
    "course.md": "notebooks/README.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
    "CHANGELOG.md": "CHANGELOG.md",
}


class Tidy(griffe.Extension):
    def on_class_members(self, *, cls: Any, **_: Any) -> None:
        """Leaves out what a constructor assigns, since its signature says the same."""
        if "__init__" in cls.members:
            for name in [name for name, member in cls.members.items() if not member.is_alias and member.is_attribute]:
                cls.del_member(name)

    def on_instance(self, *, obj: Any, **_: Any) -> None:
        """Markdown would take a doctest's `>>>` for a quotation."""
        if obj.docstring:
            obj.docstring.value = re.sub(r"^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value, flags=re.M)


def on_files(files: Any, config: Any) -> None:
    for page, source in OUTSIDE.items():
        files.append(File.generated(config, page, content=(ROOT / source).read_text("utf-8")))
    for notebook in (ROOT / "notebooks").glob("*.ipynb"):
        files.append(File.generated(config, notebook.name, abs_src_path=str(notebook)))
    files.append(File.generated(config, "api.md", content=api_reference()))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links are written for the repository. In the site, all pages lie in one folder."""
    return re.sub(r"\]\((\.\./|docs/|notebooks/)+", "](", markdown.replace("notebooks/README.md)", "course.md)"))


def public_modules(name: str = "numba_rnn") -> list[Any]:
    module = importlib.import_module(name)
    children = pkgutil.iter_modules(getattr(module, "__path__", ()))
    inner = [public_modules(f"{name}.{child.name}") for child in children if not child.name.startswith("_")]
    return sum(inner, [module])


def api_reference() -> str:
    sections = ["# API reference", "These names are [stable](conventions.md#what-is-stable)."]
    for module in public_modules():
        sections += [f"## `{module.__name__}`", module.__doc__]
        sections += [f"::: {module.__name__}.{name}" for name in module.__all__]
    return "\n\n".join(sections)
