site_name: MetaMonkey
site_description: Federated learning, meta-learning and gradient-inversion privacy audits
site_dir: build/site
strict: true
use_directory_urls: false  # So that the pages open without a server.
hooks: [docs/build.py]
exclude_docs: |
  *.py
  *.toml
  __pycache__/
watch: [README.md, CONTRIBUTING.md]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Web fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - admonition
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            # A component's Args are its fields, which no signature lists.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - install.md
  - Tutorials:
      - tutorials/maml.md
      - tutorials/federation.md
      - tutorials/flower.md
      - tutorials/defence.md
  - How to:
      - Meta-learning:
          - how-to/functional-forward.md
          - how-to/inner-loop.md
          - how-to/few-shot.md
      - Federations:
          - how-to/federation.md
          - how-to/data.md
          - how-to/tables.md
          - how-to/graphs.md
          - how-to/text.md
          - how-to/compression.md
          - how-to/privacy.md
      - Audits:
          - how-to/audit.md
          - how-to/attack.md
          - how-to/membership.md
          - how-to/malicious-server.md
          - how-to/defences.md
      - how-to/studies.md
      - how-to/devices.md
      - how-to/extending.md
  - concepts.md
  - limits.md
  - Results:
      - results/index.md
      - results/meta-learning.md
      - results/federation.md
      - results/attacks.md
      - results/studies.md
  - Reference:
      - reference/commands.md
      - reference/components.md
      - reference/methods.md
      - meta: reference/meta.md
      - harness: reference/harness.md
      - attacks: reference/attacks.md
      - scenarios: reference/scenarios.md
  - Project:
      - architecture.md
      - contributing.md
      - Licence: licence.md
