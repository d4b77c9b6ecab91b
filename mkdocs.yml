# `make docs` builds this. scripts/docs_site.py lays the site out like the repository.
site_name: per_tfagents
strict: true
use_directory_urls: false
hooks: [scripts/docs_site.py]
watch: [README.md, CHANGELOG.md, per_tfagents]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that GitHub makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            extensions: [dataclasses, scripts/docs_site.py:TrueSignatures]
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            # These are for the package's own use, though their names are public.
            filters:
              - "!^_"
              - "!^(add_transition_groups|cancel_waits_when|check_health|counts|draws|priority_state)$"
              - "!^(read_state|require_uniform_view|save_requested|settings|timeout_error|write_state)$"
              - "!^(checked_batch_size|item_bytes)$"

nav:
  - Overview: README.md
  - Tutorial: docs/tutorial.md
  - How-to:
      - docs/install.md
      - docs/environments.md
      - docs/runs.md
      - docs/studies.md
      - docs/migration.md
      - docs/data.md
      - docs/bdqn.md
      - docs/distributed.md
      - docs/extending.md
      - docs/contributing.md
  - Reference:
      - docs/configuration.md
      - docs/replay.md
      - docs/agents.md
      - docs/bdqn_model.md
      - docs/api.md
      - CHANGELOG.md
  - Results:
      - docs/results.md
      - docs/schemes.md
      - docs/performance.md
