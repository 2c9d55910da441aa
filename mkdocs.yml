site_name: storm_fast
site_description: Stochastic compositional optimization, from a Python formula, in Rust
strict: true

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Getting started:
      - index.md
      - install.md
      - concepts.md
  - Modelling:
      - data.md
      - expressions.md
      - constraints.md
      - parameters.md
      - custom-functions.md
      - problems.md
  - Solving:
      - choosing-a-method.md
      - solver.md
      - methods.md
      - troubleshooting.md
  - Deployment:
      - estimators.md
      - checkpoints.md
      - parallelism.md
      - gpu.md
      - training-loops.md
  - Analysis:
      - studies.md
      - theory.md
      - plots.md
      - experiments.md
  - Reference:
      - api.md
      - limits.md
      - checkpoint-format.md
      - paper-differences.md
      - speed.md
  - Development:
      - architecture.md
      - development.md
      - testing.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - attr_list
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_style: numpy
            docstring_options: { warnings: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
