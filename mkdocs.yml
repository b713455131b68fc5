site_name: betahat
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Quick start: index.md
  - Data:
      - formulas.md
      - files.md
      - large-data.md
      - large-factors.md
  - Linear models:
      - estimability.md
      - inference.md
      - robust-covariances.md
      - restrictions-and-gls.md
      - anova-and-means.md
      - designed-experiments.md
      - mixed-models.md
      - choosing-and-checking.md
      - many-fits.md
  - Other estimators:
      - panels.md
      - instruments.md
      - glm.md
      - glmer.md
      - m-and-z-estimation.md
  - Simulation: simulation.md
  - The theory, computed: theory.md
  - Results:
      - scales-and-effects.md
      - saving-and-reports.md
      - command.md
  - Reference:
      - api.md
      - models-and-features.md
      - coming-from-r.md
      - calibration.md
      - accuracy.md
      - speed.md
      - architecture.md
