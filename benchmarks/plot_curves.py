"""Draw runs' held-out accuracy against their time in training steps. It needs matplotlib."""

import argparse
import json
from itertools import accumulate
from pathlib import Path

from matplotlib.figure import Figure


def read(path: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("runs", nargs="+", metavar="NAME=FOLDER")
    args = parser.parse_args()
    axes = (figure := Figure((6.4, 3.2), layout="constrained")).subplots()
    for name, _, folder in (each.partition("=") for each in args.runs):
        minutes = [0, *accumulate(row["time/step"] / 60 for row in read(Path(folder, "metrics.jsonl")))]
        rows = read(Path(folder, "eval.jsonl"))
        points = [(minutes[int(row["step"])], 100 * row["accuracy"], 100 * row["accuracy_stderr"]) for row in rows]
        axes.errorbar(*zip(*points, strict=True), label=name, marker="o", markersize=4, capsize=2)
        print(name, *(f"{minute:.1f} min: {accuracy:.1f} ± {error:.1f}%;" for minute, accuracy, error in points))
    axes.set(xlabel="Minutes of training", ylabel="Held-out accuracy (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
