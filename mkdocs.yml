site_name: refimpl
site_description: Differential privacy on embeddings
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      custom_templates: docs/templates
      handlers:
        python:
          paths: [., backends]
          options:
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            preload_modules: [refimpl]  # refimpl_torch inherits from it
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
nav:
  - Tutorials:
      - index.md
      - a-year.md
  - How to:
      - training.md
      - tables.md
      - regression.md
      - embedding.md
      - budget.md
      - scale.md
      - forgetting.md
      - last-layers.md
      - text.md
      - loops.md
      - testing.md
      - hand-over.md
  - Explanation:
      - guarantees.md
      - design.md
  - Reference:
      - commands.md
      - inputs.md
      - file-format.md
      - benchmarks.md
      - api.md
