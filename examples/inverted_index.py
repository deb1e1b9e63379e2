"""An inverted index through `shardmill job run stream`: each word, and the documents that have it.

Each line of the input is a document: its name, a tab, and its text.
"""

import itertools
import re
import sys
from collections.abc import Iterator

WORD = re.compile(r"\w+")


def pairs() -> Iterator[tuple[str, str]]:
    for line in sys.stdin.buffer:
        key, _, value = line.decode(errors="replace").removesuffix("\n").partition("\t")
        yield key, value


def mapper() -> None:
    for name, text in pairs():
        sys.stdout.buffer.writelines(f"{word}\t{name}\n".encode() for word in set(WORD.findall(text.lower())))


def reducer() -> None:
    for word, found in itertools.groupby(pairs(), key=lambda pair: pair[0]):
        sys.stdout.buffer.write("\t".join([word, *sorted({name for _, name in found})]).encode() + b"\n")


if __name__ == "__main__":
    {"map": mapper, "reduce": reducer}[sys.argv[1]]()
