site_name: numba_rnn
site_description: The recurrences of sequence models as GPU kernels written in Python
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/hooks.py]
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            extensions: [docs/hooks.py:Tidy]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Overview: index.md
  - install.md
  - moving.md
  - transformers.md
  - layers.md
  - ranks.md
  - Your own recurrence:
      - scan.md
      - matrix_steps.md
      - recurrence.md
  - Ops:
      - conventions.md
      - selective_scan.md
      - ssd.md
      - linear_attention.md
      - delta_rule.md
      - causal_conv1d.md
      - scans.md
      - gated_slot_attention.md
      - rnn.md
      - egru.md
      - softmax.md
  - Look up:
      - API reference: api.md
      - command_line.md
      - performance.md
      - results.md
      - troubleshooting.md
      - CHANGELOG.md
  - Learn and extend:
      - course.md
      - kernels.md
      - CONTRIBUTING.md
      - architecture.md
