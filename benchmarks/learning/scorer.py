"""Evaluate each model whose folder is named on standard input, and print its row. One process serves a peer's run."""

import json
import sys

import rollwright

if __name__ == "__main__":
    for line in sys.stdin:
        (row,) = rollwright.evaluate(sys.argv[1], model={"name": line.strip(), "dtype": "float32"}, log={"quiet": True})
        print(json.dumps(row), flush=True)
