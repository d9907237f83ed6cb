site_name: emaopt
theme: readthedocs
nav:
  - index.md
  - choosing.md
  - schedule-free.md
  - averaging.md
  - recipes.md
  - migrating.md
  - posthoc.md
  - checkpoints.md
  - normalization.md
  - optimizers.md
  - large-models.md
  - accelerators.md
  - faq.md
  - numerics.md
  - snapshot-format.md
  - benchmarks.md
  - API reference:
      - api/averaging.md
      - api/posthoc.md
      - api/optimizers.md
      - api/flax.md
      - api/plots.md
      - api/states.md
  - architecture.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_source: false
