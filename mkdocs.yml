site_name: betahat
site_description: Linear models for Python and the command line
use_directory_urls: false  # so that the site also works from a folder
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [assets/style.css]
hooks: [docs/assets/figures.py, docs/assets/tables.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - toc: {permalink: true, toc_depth: 4}
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            members_order: source
            separate_signature: true
            line_length: 100
            show_overloads: false
            show_bases: false
            show_labels: false
            show_attribute_values: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            # Members that serve the package's own code, and that the reference leaves out.
            filters:
              - "!^_"
              - "!^(block_.*|coef_(index|array|columns)|estimates|refuse|require_inference|statements|scales)$"
              - "!^(term_columns|table_notes|model_name|statistics|describe|estimability_notes|response_facts)$"
              - "!^(common_sigma|per_row|new_error|predictor|predictions|predict_in_batches|margins|average_effects)$"
              - "!^(scores|resampler|deletion|weighted_cholesky|precision_times|parameter_count|problem|rows)$"
              - "!^(conditional_variance|loglik_with|with_functions|changed_by|of|open|grid|encoded|fit_on_effects)$"
              - "!^(design|solved|instrument_tests|random|whitener|least_squares_norm|gain|fixed_variance)$"
              - "!^(failure_note|f|chi_square|wald)$"
nav:
  - Start here: index.md
  - Worked analyses:
      - example-experiment.md
      - example-panel.md
      - example-logit.md
      - example-simulation.md
  - Formulas and data:
      - formulas.md
      - files.md
      - large-data.md
      - large-factors.md
  - Inference:
      - inference.md
      - estimability.md
      - anova-and-means.md
      - robust-covariances.md
      - scales-and-effects.md
      - choosing-and-checking.md
  - Models:
      - restrictions-and-gls.md
      - panels.md
      - instruments.md
      - mixed-models.md
      - designed-experiments.md
      - glm.md
      - glmer.md
      - m-and-z-estimation.md
      - many-fits.md
  - Simulation and theory:
      - simulation.md
      - theory.md
  - Output:
      - saving-and-reports.md
      - command.md
  - Reference:
      - api.md
      - reference/models.md
      - reference/tools.md
      - reference/fit.md
      - reference/fits-by-model.md
      - reference/results.md
      - models-and-features.md
      - coming-from-r.md
      - bibliography.md
  - How well it works:
      - calibration.md
      - accuracy.md
      - speed.md
      - architecture.md
