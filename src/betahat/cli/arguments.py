"""The command's options and help."""

from __future__ import annotations

import argparse
import re
from typing import Any, NoReturn

from betahat import __version__

_EXAMPLES = {
    "fit": """
  betahat fit "body_mass_g ~ flipper_length_mm + species * sex" penguins.csv
  betahat fit "y ~ a * b" trial.xlsx --anova --means "a | b"
  betahat fit "wage ~ age | state | school ~ distance" survey.dta --cluster state
  betahat fit "log(q) ~ log(k) + log(l)" firms.dta --cluster state --test "log(k) + log(l) = 1"
  betahat fit "sold ~ price" "sales/*.parquet" --family binomial --save model.json
  betahat fit "low ~ age + race" births.csv --family binomial --ratio --effects --html births.html
  cat data.csv | betahat fit "y ~ x" - --json""",
    "predict": """
  betahat predict model.json new.csv --interval prediction --keep id --output predictions.csv""",
    "report": """
  betahat report simple.json full.json --stars --drop Intercept --output table.docx
  betahat report logit.json --ratio --show interval --keep "age*" --label age=Age""",
    "select": """
  betahat select "y ~ ." data.csv
  betahat select "y ~ (a + b + x)^2" data.csv --method stepwise --criterion aic --keep x""",
    "simulate": """
  betahat simulate "y ~ x" design.csv --coef 3,2 --reps 100000 --seed 1
  betahat simulate "y ~ x" design.csv --coef 3,2 --errors t:3 --estimators ols,HC3,huber
  betahat simulate "y ~ x + I(x^2)" design.csv --coef 3,2,0.1 --fit "y ~ x" --hypothesis "x = 2"
  betahat simulate "y ~ arm + (1 | subject)" design.csv --coef 0,1 --random-cov subject=2 --reps 500""",
    "manova": """
  betahat manova "cbind(length, depth) ~ species * sex" penguins.csv --statistic wilks""",
    "estimability": """
  betahat estimability "~ a * b" plan.csv --function "a[T.q]" --json""",
    "inspect": """
  betahat inspect survey.sav
  betahat inspect export.csv --header-rows 2 --missing age=999""",
}
FILE_OPTIONS = (
    "separator",
    "decimal",
    "encoding",
    "header_line",
    "header_rows",
    "skip_footer",
    "fill",
    "sheet",
    "date_format",
    "first_year",
    "labels",
    "text",
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # Before Python 3.13, "--coef -1,2" would be taken for two options.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"betahat: {message}. See '{self.prog} --help'.\n")


def _command(
    commands: Any, name: str, summary: str, first: str = "", meaning: str = "", reads_data: bool = True
) -> Any:
    parser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        epilog=f"examples:{_EXAMPLES[name]}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if not reads_data:
        return parser
    if first:
        parser.add_argument(first, metavar=first.upper(), help=meaning)
    parser.add_argument(
        "files",
        metavar="FILE",
        nargs="+",
        help="CSV, Parquet (or a folder of it), Feather, xlsx, Stata, SPSS or SAS; a glob; or - for standard input",
    )
    return parser


def _add_file_options(parser: Any) -> None:
    add = parser.add_argument_group("reading files (all found without these, unless a file is ambiguous)").add_argument
    add("--separator", metavar="CHARACTER")
    add("--decimal", metavar="MARK", choices=[".", ","], help="the decimal mark")
    add("--encoding", metavar="NAME", help="such as cp1250")
    add("--header-line", metavar="N", type=int, help="the line that names the columns, from 1")
    add("--header-rows", metavar="N", type=int, help="the rows that the header takes, such as 2 with a row of units")
    add("--fill", action="store_true", help="let a row leave out its last, empty cells")
    add("--skip-footer", metavar="N", type=int, help="lines to leave out at the end")
    add("--sheet", metavar="NAME", help="a spreadsheet's sheet, by name or from 1")
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y")
    add("--first-year", metavar="YEAR", type=int, help="two-digit years fall in the hundred years from this one")
    add("--no-labels", dest="labels", action="store_false", help="read Stata, SPSS or SAS codes as plain numbers")
    add(
        "--missing",
        metavar="TEXT",
        action="append",
        default=[],
        help="a further spelling of a missing value, or COLUMN=TEXT for one column; may be repeated",
    )
    add("--text", metavar="COLUMN", action="append", default=[], help="read this column as a factor; may be repeated")


def _add_fit(commands: Any) -> Any:
    parser = _command(commands, "fit", "Fit a model and print its summary.", "formula", 'such as "y ~ x + g"')
    add = parser.add_argument
    add(
        "--model",
        choices=["lm", "glm", "rq", "rlm", "iv", "lmer", "glmer"],
        help="by default lm; glm with --family; rq with --tau; iv with instruments; lmer or glmer with (1 | g)",
    )
    add("--family", help="for glm and glmer: binomial, poisson, gamma, negative_binomial, ...")
    add("--link", help="for glm and glmer")
    add("--firth", action="store_true", default=None, help="for glm: Firth's correction")
    add("--theta", type=float, help="for the negative binomial: a fixed shape")
    add("--nodes", type=int, help="for glmer: quadrature nodes; 1 is Laplace's approximation")
    add("--df", choices=["satterthwaite", "kenward-roger"], help="for lmer")
    add("--tau", type=float, help="for rq: the quantile (0.5)")
    add("--loss", choices=["huber", "bisquare"], help="for rlm")
    add(
        "--method",
        choices=["m", "mm", "2sls", "liml", "reml", "ml"],
        help="for rlm: m or mm; for iv: 2sls or liml; for lmer: reml or ml",
    )
    add("--weights", metavar="COLUMN", help="inverse variances")
    add("--sampling-weights", metavar="COLUMN", help="a survey's weights, with design-based errors")
    add("--freq", metavar="COLUMN", help="counts of repeated rows")
    add("--robust", metavar="KIND", nargs="?", const="", help="HC0 to HC4, CR1 to CR3, HAC or EWC; may be left out")
    add(
        "--cluster",
        metavar="COLUMN",
        action="append",
        help="cluster the errors; a:b for combinations, twice for two ways",
    )
    add("--lags", type=int, help="for HAC")
    add("--time", metavar="COLUMN", help="errors are correlated over these dates or numbers")
    add("--group", metavar="COLUMN", help="the independent series, with --time or --lags")
    add("--strata", metavar="COLUMN", help="a survey's strata; --cluster names its sampling units")
    add("--restrict", metavar="TEXT", action="append", help='for lm: such as "x1 + x2 = 1, x3 >= 0"')
    add(
        "--test",
        metavar="TEXT",
        action="append",
        default=[],
        help='a joint hypothesis, such as "x1 = x2 = 0"; may be repeated',
    )
    add("--estimate", metavar="TEXT", action="append", help='functions of the coefficients, such as "x1 / x2"')
    add(
        "--anova",
        metavar="TYPE",
        nargs="?",
        const=2,
        type=int,
        choices=[1, 2, 3],
        help="tests by term, of type 1, 2 (default) or 3",
    )
    add(
        "--means",
        metavar="FACTORS",
        action="append",
        default=[],
        help='marginal means and their pairs: "a", "a, b", or "a | b" within b',
    )
    add("--letters", action="store_true", help="with --means: letters that show which means differ")
    add("--contrast", choices=["poly", "consecutive", "interaction"], help="with --means: these in place of the pairs")
    add(
        "--effects",
        metavar="VARIABLES",
        nargs="?",
        const="",
        help='average marginal effects: of all, of "x, z", or "x | g" within g',
    )
    add("--scale", choices=["link", "response"], help="of --means and --effects; response undoes a link and log(y)")
    add("--ratio", action="store_true", help="odds, rate or geometric-mean ratios")
    add("--level", type=float, default=0.95, help="of the intervals (0.95)")
    add("--json", action="store_true", help="print one JSON object")
    add("--html", metavar="PATH", help="write a page with the summary, ANOVA, diagnostics and plots")
    add("--save", metavar="PATH", help="write the fit, for betahat predict and betahat report")
    add("--absorbed", metavar="PATH", help="write the effects absorbed by y ~ x | firm, as CSV")
    return parser


def _add_predict(commands: Any) -> Any:
    parser = _command(
        commands,
        "predict",
        "Predict from a saved fit, as CSV with a row for each new row.",
        "model",
        "a file from --save",
    )
    add = parser.add_argument
    add("--interval", choices=["confidence", "prediction"])
    add("--level", type=float, default=0.95)
    add(
        "--scale",
        choices=["link", "response", "mean"],
        help="response undoes a link and a transform such as log(y); mean gives the mean of y",
    )
    add("--weights", metavar="COLUMN", help="the new rows' weights, for a prediction interval")
    add("--keep", metavar="COLUMN", action="append", default=[], help="copy this column to the output; may be repeated")
    add("--output", "--out", "-o", metavar="PATH", help="write to this file, not to standard output")
    return parser


def _add_select(commands: Any) -> Any:
    parser = _command(
        commands, "select", "Choose among a formula's terms.", "formula", 'the largest model, such as "y ~ ."'
    )
    add = parser.add_argument
    add("--method", choices=["exhaustive", "stepwise", "forward", "backward"], default="exhaustive")
    add("--criterion", choices=["aic", "aicc", "bic", "adj_r2", "cp", "p_value"], default="bic")
    add("--keep", metavar="TERM", action="append", default=[], help="a term that stays; may be repeated")
    add("--alpha", type=float, default=0.05, help="for --criterion p_value")
    add("--weights", metavar="COLUMN")
    add("--json", action="store_true", help="print one JSON object")
    add("--save", metavar="PATH", help="write the chosen fit")
    return parser


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.replace(",", " ").split()]


def _add_simulate(commands: Any) -> Any:
    parser = _command(
        commands,
        "simulate",
        "Run a Monte Carlo study on the design in a file.",
        "formula",
        'such as "y ~ x"; y is drawn',
    )
    add = parser.add_argument
    add(
        "--coef",
        metavar="NUMBERS",
        type=_numbers,
        nargs="+",
        required=True,
        help="the true coefficients in order, such as 3,2 or -1 0.5",
    )
    add("--sigma", type=float, default=1)
    add(
        "--errors",
        metavar="KIND",
        default="normal",
        help="normal, t, skewed, heteroskedastic or ar1; with a number as in t:3",
    )
    add("--family", choices=["binomial", "poisson"])
    add("--link")
    add("--estimators", metavar="NAMES", help="such as ols,HC3,gls,huber,quantile")
    add("--fit", metavar="FORMULA", help="fit this in place of the true formula")
    add("--function", metavar="TEXT", action="append", help='a linear function, such as "x - z"; may be repeated')
    add("--hypothesis", metavar="TEXT", help='a joint test, such as "x = z = 0"')
    add(
        "--random-cov",
        metavar="GROUPING=VARIANCES",
        action="append",
        help="of a grouping's random effects, as in subject=4,0.5; a matrix has ';' between its rows",
    )
    add("--reps", type=int, default=10_000)
    add("--seed", type=int, default=0)
    add("--json", action="store_true", help="print one JSON object")
    return parser


def _add_manova(commands: Any) -> Any:
    summary = "Test each term on several responses together."
    parser = _command(commands, "manova", summary, "formula", 'such as "cbind(y1, y2) ~ g"')
    add = parser.add_argument
    add("--statistic", choices=["pillai", "wilks", "hotelling", "roy"], default="pillai")
    add("--type", type=int, choices=[1, 2, 3], default=2, help="of the hypotheses (2)")
    add("--weights", metavar="COLUMN", help="inverse variances")
    add("--freq", metavar="COLUMN", help="counts of repeated rows")
    add("--json", action="store_true", help="print one JSON object")
    return parser


def _add_estimability(commands: Any) -> Any:
    parser = _command(
        commands, "estimability", "Show what a planned design can estimate.", "formula", 'such as "~ a * b"'
    )
    add = parser.add_argument
    add("--function", metavar="TEXT", action="append", default=[], help="a function to check; may be repeated")
    add("--json", action="store_true", help="print one JSON object")
    return parser


def _add_report(commands: Any) -> None:
    add = _command(
        commands, "report", "Set saved fits side by side, in a table for a journal.", reads_data=False
    ).add_argument
    add("models", metavar="MODEL", nargs="+", help="a file from --save")
    add("--heading", metavar="TEXT", action="append", help="once for each model; by default the files' names")
    add("--keep", metavar="NAME", action="append", help="a term, coefficient or glob to show; may be repeated")
    add("--drop", metavar="NAME", action="append", help="one to leave out; may be repeated")
    add("--label", metavar="OLD=NEW", action="append", default=[], help="a new name for a row; may be repeated")
    add("--stars", action="store_true", help="mark p-values below 0.05, 0.01 and 0.001")
    add("--digits", metavar="N", type=int, default=3, help="the number of decimals (3)")
    add("--stats", metavar="NAMES", help="the figures of the whole fit, such as r2,aic; by default all")
    add("--show", choices=["se", "interval"], default="se", help="what stands under each estimate")
    add("--ratio", action="store_true", help="odds, rate or geometric-mean ratios")
    add("--level", type=float, default=0.95, help="of the intervals (0.95)")
    add("--title", metavar="TEXT", default="")
    add(
        "--output",
        "--out",
        "-o",
        metavar="PATH",
        action="append",
        default=[],
        help="a .docx, .xlsx, .tex, .html, .md or .csv file; may be repeated",
    )


def _add_inspect(commands: Any) -> Any:
    return _command(commands, "inspect", "Show how a file is read: its layout, and each column's kind and values.")


def build_parser() -> argparse.ArgumentParser:
    """The parser of the whole command line."""
    epilog = "examples:" + "".join("\n" + examples.splitlines()[1] for examples in _EXAMPLES.values())
    description = "Linear models: estimation, inference and simulation."
    parser = _Parser(
        prog="betahat", description=description, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action="version", version=f"betahat {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for add in (_add_fit, _add_predict, _add_select, _add_simulate, _add_manova, _add_estimability, _add_inspect):
        _add_file_options(add(commands))
    _add_report(commands)
    return parser
