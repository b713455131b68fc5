"""Time betahat beside its peers, check that the answers agree, and print a Markdown table."""

import argparse
import fnmatch
import sys

from benchmarks.goals import GOALS


def duration(seconds):
    return "" if seconds != seconds else f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="names of workloads, with wildcards; all by default")
    parser.add_argument("--sweep", action="store_true", help="the sweep over functions, interfaces, sizes and shapes")
    parser.add_argument(
        "--costs", action="store_true", help="what awkward data and extra results cost, beside a plain fit"
    )
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    args = parser.parse_args()
    workloads = GOALS
    if args.sweep:
        from benchmarks.sweep import SWEEP as workloads
    elif args.costs:
        from benchmarks.costs import COSTS as workloads
    print("| workload | betahat | peak MB | fastest peer | its time | ratio | goal | |")
    print("|---|--:|--:|---|--:|--:|--:|---|")
    wrong = False
    for workload in workloads:
        if args.patterns and not any(fnmatch.fnmatch(workload.name, pattern) for pattern in args.patterns):
            continue
        row = workload.run(not args.alone)
        ratio = row["peer_seconds"] / row["seconds"]
        remarks = ["goal missed"] * bool(row["missed"]) + [f"answer differs from {name}" for name in row["disagree"]]
        wrong |= bool(row["disagree"])
        cells = [row["workload"], duration(row["seconds"]), f"{row['megabytes']:.0f}", row["peer"] or ""]
        cells += [
            duration(row["peer_seconds"]),
            f"{ratio:.3g}" if row["peer"] else "",
            f"{row['goal']:.3g}",
            "; ".join(remarks),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(wrong)


if __name__ == "__main__":
    main()
