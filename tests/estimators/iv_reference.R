# The numbers in test_iv.py. Run from the repository's root: Rscript tests/estimators/iv_reference.R
options(digits = 12)
d <- na.omit(read.csv("examples/penguins.csv", na.strings = c("", "NA")))
d$w <- d$year - 2006
d$g <- paste(d$island, d$year, d$sex)
f <- body_mass_g ~ sex + flipper_length_mm | sex + bill_length_mm + bill_depth_mm
show <- function(label, values) cat(label, ": ", paste(format(c(values), trim = TRUE), collapse = ", "), "\n", sep = "")

m <- AER::ivreg(f, data = d, weights = w)
s <- summary(m, diagnostics = TRUE)
show("coef", coef(m))
show("se", sqrt(diag(vcov(m))))
show("sigma, r2", c(s$sigma, s$r.squared))
show("diagnostics", s$diagnostics[, "statistic"])
for (kind in c("HC2", "HC3")) show(kind, estimatr::iv_robust(f, d, weights = w, se_type = kind)$std.error)
cr2 <- estimatr::iv_robust(f, d, clusters = g)
show("CR2 se, df", c(cr2$std.error, cr2$df))
design <- survey::svydesign(~g, strata = ~sex, weights = ~w, data = d)
show("survey", survey::SE(survey::svyivreg(f, design)))
e <- fixest::feols(body_mass_g ~ sex | island + year | flipper_length_mm ~ bill_length_mm + bill_depth_mm, d, vcov = "iid")
show("absorbed", c(coef(e), fixest::se(e), fixest::fitstat(e, "sargan")$sargan$stat))
