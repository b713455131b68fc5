"""python -m calibration [FAMILY ...]: run the scenarios, and rewrite those families' sections of the page."""

import argparse
import sys

from calibration.harness import families, lines_of, run, settled, write_section


def main():
    known = families()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(known)}; by default all")
    parser.add_argument("--only", metavar="TEXT", default="", help="only designs with this text; leaves the page alone")
    parser.add_argument("--reps", type=int, help="another number of replications; leaves the page alone")
    parser.add_argument("--jobs", type=int, help="worker processes, or -1 for one on each core")
    options = parser.parse_args()
    if unknown := set(options.families) - set(known):
        parser.error(f"no such family: {', '.join(sorted(unknown))}")
    outside = 0
    for name in options.families or known:
        lines = []
        for scenario in known[name].SCENARIOS:
            if options.only in scenario.design:
                rows = run(scenario, options.reps, options.jobs) if options.reps else settled(scenario, options.jobs)
                outside += sum(not row.holds for row in rows)
                lines += lines_of(rows)
                print(*lines_of(rows), sep="\n", flush=True)
        if not options.only and not options.reps:
            write_section(name, lines)
    return f"{outside} rows lie outside the band." if outside else 0


if __name__ == "__main__":
    sys.exit(main())
