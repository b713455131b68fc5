# The numbers in test_glmer.py: python clinic_data.py | Rscript glmer_reference.R
d <- read.csv(file("stdin"))
show <- function(name, values) cat(sprintf('    "%s": [%s],\n', name, paste(signif(values, 7), collapse = ", ")))
control <- lme4::glmerControl("bobyqa", tolPwrss = 1e-13, optCtrl = list(rhoend = 1e-10))
lme4 <- function(formula, family) {
  m <- lme4::glmer(as.formula(formula), d, family, control = control)
  effects <- lme4::ranef(m)$a
  variance <- attr(effects, "postVar")
  if (is.list(variance)) variance <- variance[[1]]
  show(formula, c(logLik(m), lme4::fixef(m)[2:3], sqrt(diag(as.matrix(vcov(m))))[2:3], lme4::VarCorr(m)$a[1, 1],
                  effects[1, 1], sqrt(variance[1, 1, 1])))
}
lme4("y ~ x + t + (1 | a)", binomial)
lme4("cbind(s, f) ~ x + t + (x | a)", binomial)
lme4("cbind(s, f) ~ x + t + (x || a) + (1 | b)", binomial)
lme4("k ~ x + t + (x | a) + (1 | b) + (1 | c)", poisson)
# glmmTMB takes Laplace's approximation with the observed information, under any link.
tmb <- function(name, formula, family) {
  m <- glmmTMB::glmmTMB(formula, d, family)
  show(name, c(logLik(m), summary(m)$coefficients$cond[2:3, 1:2], glmmTMB::VarCorr(m)$cond$a[1, 1], sigma(m)))
}
tmb("probit", cbind(s, f) ~ x + t + (1 | a) + (1 | b), binomial("probit"))
tmb("cloglog", cbind(s, f) ~ x + t + (1 | a) + (1 | b), binomial("cloglog"))
tmb("log", k ~ x + t + (1 | a) + (1 | b), glmmTMB::nbinom2)
limits <- confint(lme4::glmer(k ~ x + t + (x | a) + (1 | b), d, poisson, control = control), "theta_", quiet = TRUE)
show("PROFILE", t(rbind(limits[1:2, ]^2, limits[3, ], limits[4, ]^2)))
