# The tools come from .venv, which `./run test` makes, so their versions are those of CI.
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff, entry: .venv/bin/ruff check --fix, language: system, types_or: [python, jupyter]}
      - {id: format, name: ruff format, entry: .venv/bin/ruff format, language: system, types_or: [python, jupyter]}
      - {id: imports, name: import-linter, entry: .venv/bin/lint-imports, language: system, types: [python], pass_filenames: false}
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, types: [python], pass_filenames: false}
