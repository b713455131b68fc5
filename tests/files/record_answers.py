"""Record what the saved fits in a folder answer, under the release that wrote them: `python record_answers.py FOLDER`.

The files of format 1 are fits to the penguins. Those of format 2 are fits to a panel with 20 firms.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import betahat as bh

HERE = Path(__file__).parent
PENGUINS = pd.read_csv(HERE.parents[1] / "examples" / "penguins.csv").iloc[[0, 200, 300]]
PANEL = pd.DataFrame({"x": [49.0, 51.0], "z": [0.5, -1.0], "firm": [4, 11]})


def answers(path):
    """Each result's numbers, for those that the fit can give."""
    fit = bh.load(path)
    new, factor = (PANEL, "firm") if "firm" in fit.formula else (PENGUINS, "species")
    calls = {
        "coefficients": lambda: fit.table()[["estimate", "se", "df"]],
        "p_values": lambda: fit.table().query("estimable")["p_value"],
        "predictions": lambda: fit.predict(new),
        "confidence": lambda: fit.predict(new, interval="confidence"),
        "prediction": lambda: fit.predict(new, interval="prediction"),
        "means": lambda: fit.means(factor).table()[["estimate", "se"]],
        "sums_of_squares": lambda: fit.anova(type=1)["sum_sq"],
        "aic": lambda: [fit.aic],
    }
    found = {}
    for name, call in calls.items():
        try:
            found[name] = np.asarray(call(), float).ravel().tolist()
        except (bh.BetahatError, AttributeError, KeyError):
            continue
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for folder in sys.argv[1:]:
        recorded = {path.name: answers(path) for path in sorted((HERE / folder).glob("*.json"))}
        (HERE / f"{folder}_answers.json").write_text(json.dumps(recorded) + "\n")
