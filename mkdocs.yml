site_name: shardline
site_description: Sharded training for PyTorch models that do not fit
use_directory_urls: false
hooks: [docs/tools/site_layout.py]
watch: [README.md, CONTRIBUTING.md]
exclude_docs: tools/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [docs/site.css]

plugins:
  - search:
      # Also splits at punctuation, so that "state_bits" finds "state_bits=8".
      separator: '[\s\-,:!=\[\]()"`/.]+'

markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences

nav:
  - Start:
      - Overview: README.md
      - docs/install.md
      - Tutorial: docs/tutorial.md
      - docs/memory.md
      - docs/gpu-status.md
  - Guides:
      - Train:
          - docs/guides/qlora.md
          - docs/guides/one-card.md
          - docs/guides/dpo-grpo.md
          - docs/guides/diffusion.md
          - docs/guides/cpp.md
      - Run a job:
          - docs/guides/fit.md
          - docs/guides/resume.md
          - docs/guides/cluster.md
      - Move over:
          - docs/frameworks.md
          - docs/guides/from-ddp.md
          - docs/guides/from-deepspeed-fsdp2.md
      - Mend a failure:
          - docs/guides/out-of-memory.md
          - docs/guides/placement-error.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/cpp.md
      - docs/reference/command.md
      - docs/reference/features.md
      - docs/reference/errors.md
      - docs/reference/launchers.md
      - docs/reference/examples.md
      - docs/reference/checkpoint-format.md
      - docs/reference/glossary.md
      - docs/performance.md
  - Explanations:
      - Training:
          - docs/promise.md
          - docs/precision.md
          - docs/optimizers.md
          - docs/uneven.md
          - docs/rank-local.md
      - Memory:
          - docs/large.md
          - docs/quantize.md
          - docs/small-state.md
          - docs/planning.md
      - Jobs:
          - docs/weights.md
          - docs/checkpoints.md
          - docs/placement.md
          - docs/clusters.md
          - docs/faults.md
          - docs/profiling.md
          - docs/overlap.md
  - Contributing:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/testing.md
