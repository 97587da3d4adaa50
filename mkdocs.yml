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
  - Start: index.md
  - Train:
      - training.md
      - inputs.md
      - epsilon.md
      - budget.md
      - evaluation.md
      - large-data.md
      - distributed.md
      - loops.md
  - Forget:
      - removal.md
      - stores.md
      - signatures.md
      - a-month.md
      - last-layers.md
  - Encode:
      - text.md
      - codebook.md
      - tokens.md
      - audit.md
      - encoder.md
  - Check:
      - privacy.md
      - oracle.md
      - whole-steps.md
  - Reference:
      - command-line.md
      - hand-over.md
      - data-files.md
      - mechanisms.md
      - migrating.md
      - file-format.md
      - architecture.md
      - benchmarks.md
      - devices.md
  - Python API:
      - refimpl: api.md
      - refimpl.accounting: api-accounting.md
      - refimpl.dp_transfer: api-dp-transfer.md
      - refimpl.testing: api-testing.md
      - refimpl_torch: api-torch.md
