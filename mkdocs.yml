site_name: covary
site_dir: build/site
use_directory_urls: false
theme: { name: material, font: false }
validation: { anchors: warn, omitted_files: warn }
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: { warnings: false }
            show_root_heading: true
            show_source: false
            show_bases: false
nav:
  - index.md
  - guide.md
  - switching.md
  - Using:
      - command-line.md
      - tables.md
      - regression.md
      - targets.md
      - new-rows.md
      - classification.md
      - kriging.md
      - simulators.md
      - forecasting.md
      - experiments.md
      - explaining.md
      - plots.md
      - scaling.md
  - Reference:
      - default-model.md
      - kernels.md
      - methods.md
      - model-files.md
      - limits.md
      - api.md
      - benchmarks.md
  - Developing:
      - extending.md
      - architecture.md
