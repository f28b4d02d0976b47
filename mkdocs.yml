site_name: trainfeed
site_description: Fast video reading, exact epochs and step timing for LLaMA-Factory and ms-swift
use_directory_urls: false  # so that links work when site/ is opened without a server

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            members_order: source
            docstring_section_style: list

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/slow-training.md
      - guides/out-of-memory.md
      - guides/bad-rows.md
      - guides/hurting-rows.md
      - guides/check-inputs.md
      - guides/packed-data.md
      - guides/resume.md
      - guides/preemption.md
      - guides/own-trainer.md
      - guides/other-tools.md
      - troubleshooting.md
  - Reference:
      - reference/settings.md
      - reference/commands.md
      - trainfeed show: reference/show.md
      - trainfeed verify: reference/verify.md
      - trainfeed tune: reference/tune.md
      - reference/api.md
      - reference/data-sets.md
      - reference/video.md
      - reference/read-errors.md
      - reference/long-videos.md
      - reference/epochs-and-rows.md
      - reference/share-prefix.md
      - reference/balancing.md
      - reference/group-by-video.md
      - reference/checkpoints.md
      - reference/inference.md
      - reference/report.md
      - reference/row-losses.md
      - models.md
      - reference/support.md
      - benchmarks.md
  - Development:
      - tour.md
      - architecture.md
  - 中文:
      - zh/tutorial.md
      - zh/troubleshooting.md
