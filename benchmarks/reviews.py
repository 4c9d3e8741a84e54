"""Write Pang and Lee's sentence polarity data as reviews.csv, with a config that trains on it."""

import argparse
import csv
from pathlib import Path

from workloads import MODEL

CONFIG = f"""\
out = "run"
steps = 30
model = "{MODEL}"
reward = "exact"

[data]
path = "reviews.csv"
raw = true
template = '''
Review: dull and far too long .
Sentiment: negative

Review: a joy from start to finish .
Sentiment: positive

Review: {{{{prompt}}}}
Sentiment:'''

[rollout]
prompts_per_step = 32
samples_per_prompt = 16
max_new_tokens = 1

[optim]
lr = 5e-6
schedule = "linear"

[eval]
holdout = 0.04
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="NLTK's sentence_polarity folder")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    (args.folder / "config.toml").write_text(CONFIG, encoding="utf-8")
    with (args.folder / "reviews.csv").open("w", encoding="utf-8", newline="") as file:
        (writer := csv.writer(file)).writerow(["prompt", "label"])
        for label in ("positive", "negative"):
            lines = (args.corpus / f"rt-polarity.{label[:3]}").read_text(encoding="utf-8").splitlines()
            writer.writerows((line.strip(), label) for line in lines)


if __name__ == "__main__":
    main()
