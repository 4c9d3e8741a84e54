"""How long a run takes to reach its first step on a million rows, and how much memory they add, in each format."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from workloads import MODEL

FORMATS = ("jsonl", "json", "csv", "parquet")


def write(path: Path, rows: Iterator[dict[str, str]]) -> None:
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(list(rows)), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            (writer := csv.DictWriter(file, ["question", "answer"])).writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":
            json.dump(list(rows), file)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def start(data: Path) -> tuple[float, int]:
    """The seconds and the resident bytes at which the run has probed its engine, just before the first step."""
    out = data.with_name(f"run-{data.name}")
    code = (
        "import sys, rollwright.commands, rollwright.runs.guard as guard\n"
        "guard.Guard.check_start = lambda *_: (print('READY', flush=True), sys.stdin.read(), sys.exit())\n"
        "rollwright.commands.main()"
    )
    flags = [
        "train",
        "--model",
        MODEL,
        "--model.dtype",
        "float32",
        "--data",
        str(data),
        "--reward",
        "gsm8k",
        "--out",
        str(out),
    ]
    began, pipes = time.perf_counter(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, *flags], text=True, **pipes) as process:
        if "READY\n" not in process.stdout:
            raise SystemExit(f"The run on {data.name} did not start.")
        return time.perf_counter() - began, psutil.Process(process.pid).memory_info().rss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K as JSON Lines; its rows are numbered and repeated")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    args = parser.parse_args()
    originals = [json.loads(line) for line in args.gsm8k.read_text(encoding="utf-8").splitlines()]

    def rows(count: int) -> Iterator[dict[str, str]]:
        for number, row in enumerate(islice(cycle(originals), count)):
            yield {"question": f"{number}. {row['question']}", "answer": f"{number}. {row['answer']}"}

    with tempfile.TemporaryDirectory() as folder:
        write(few := Path(folder) / "few.jsonl", rows(100))
        seconds, least = start(few)
        print(f"100 rows: {seconds:.1f} s", flush=True)
        for kind in args.formats:
            write(path := Path(folder) / f"many.{kind}", rows(args.rows))
            seconds, resident = start(path)
            size = path.stat().st_size / 1e6
            print(f"{kind} ({size:.0f} MB): {seconds:.1f} s, {(resident - least) / 1e6:+.0f} MB", flush=True)
            path.unlink()


if __name__ == "__main__":
    main()
