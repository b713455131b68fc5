# Prints REFERENCE of test_survey.py. Its argument is a CSV file of that test's sample().
library(survey)
d <- read.csv(commandArgs(TRUE)[1])
designs <- list(
  rows = svydesign(~1, weights = ~w, data = d),
  units = svydesign(~k, weights = ~w, data = d),
  strata = svydesign(~1, strata = ~a, weights = ~w, data = d),
  both = svydesign(~j, strata = ~a, weights = ~w, data = d, nest = TRUE)
)
for (name in names(designs)) {
  linear <- svyglm(y ~ x, designs[[name]])
  logit <- svyglm(hit ~ x, designs[[name]], family = quasibinomial(), epsilon = 1e-14)
  values <- signif(c(SE(linear), SE(logit), degf(logit$survey.design)), 10)
  cat(sprintf('    "%s": [%s],\n', name, paste(values, collapse = ", ")))
}
