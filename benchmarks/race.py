"""Race jaxmc against its peers to an effective sample size of 10,000, and print the table.

Every heat has a process of its own. Run nothing else meanwhile.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

from peers import PEERS
from targets import TARGETS
from timing import print_row

START_SECONDS = 15  # for a heat's imports, and for judging its draws


def heat(options, sampler, target, seed, timeout):
    """The result of one heat, or None if it failed or ran out of time. Details go to stderr."""
    command = [
        sys.executable,
        Path(__file__).with_name("heat.py"),
        options.posteriordb,
        sampler,
        target,
        str(seed),
    ]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=True)
        row = report = json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        row, report = None, "ran out of time"
    except subprocess.CalledProcessError as error:
        row, report = None, f"failed: {error.stderr.splitlines()[-1:]}"
    print(sampler, target, seed, report, file=sys.stderr, flush=True)
    return row


def right_peers(options, target):
    """The heats of the peers that were right. If every peer is wrong, they get the next seed."""
    for seed in options.seeds:
        right, timeout = {}, options.timeout
        for peer in options.peers:
            row = heat(options, peer, target, seed, timeout)
            if row and row["right"]:
                right[peer] = row
                # No pilot reaches twice the ESS wanted, so one that takes longer than this cannot win.
                timeout = min(timeout, 2 * row["cold"] + START_SECONDS)
        if right:
            break
    return right


def mean_times(rows):
    return {kind: geometric_mean(row[kind] for row in rows) for kind in ("warm", "cold")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posteriordb", type=Path, help="a clone of github.com/stan-dev/posteriordb")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="jaxmc runs them all")
    parser.add_argument("--timeout", type=float, default=150, help="seconds allowed to each heat")
    options = parser.parse_args()
    if not (options.posteriordb / "posterior_database").is_dir():
        parser.error(f"{options.posteriordb} has no posterior_database folder")

    columns = ["jaxmc", "Best peer", "Ratio"]
    print_row(
        "Target", "Right", *(f"{name}, {kind}" for kind in ("warm", "cold") for name in columns), header=True
    )
    ratios = {"warm": [], "cold": []}
    for target in options.targets:
        ours = [heat(options, "jaxmc", target, seed, options.timeout) for seed in options.seeds]
        if None in ours:
            sys.exit(f"jaxmc did not finish {target}")
        right = right_peers(options, target)
        cells = []
        for kind, seconds in mean_times(ours).items():
            if not right:
                cells += [seconds, "-", "-"]
                continue
            best, peer = min((row[kind], peer) for peer, row in right.items())
            ratios[kind].append(best / seconds)
            cells += [seconds, f"{best:.3g} {peer}", f"{best / seconds:.1f}x"]
        print_row(target, f"{sum(row['right'] for row in ours)}/{len(ours)}", *cells)
    if ratios["warm"]:
        warm, cold = (f"**{geometric_mean(values):.1f}x**" for values in ratios.values())
        print_row("**Geometric mean**", "", "", "", warm, "", "", cold)


if __name__ == "__main__":
    main()
