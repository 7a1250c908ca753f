"""Turn the JapaneseVowels .ts files of the UEA archive into train.npz and test.npz."""

import argparse
from pathlib import Path

import numpy as np


def convert(source: Path, target: Path) -> None:
    rows = [line.split(":") for line in source.read_text().partition("@data")[2].split()]
    series = [np.array([channel.split(",") for channel in row[:-1]], float).T for row in rows]
    lengths = np.array([len(each) for each in series])
    x = np.stack([np.pad(each, ((0, lengths.max() - len(each)), (0, 0))) for each in series])
    np.savez(target, x=x, y=[int(row[-1]) for row in rows], lengths=lengths)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder with the two .ts files")
    parser.add_argument("target", type=Path, help="the folder to write to")
    folders = parser.parse_args()
    folders.target.mkdir(parents=True, exist_ok=True)
    for split in "train", "test":
        convert(
            folders.source / f"JapaneseVowels_{split.upper()}.ts", folders.target / f"{split}.npz"
        )
