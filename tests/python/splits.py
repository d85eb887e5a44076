"""Ways to spread sequences over ranks, for the tests of both front ends."""

import random
from itertools import pairwise

PER_TOKEN = ("q", "k", "v", "g", "beta", "erase", "write", "x", "residual")

# The tokens of each rank, and the boundaries of packed sequences or None.
SPLITS = {
    "two": ([70, 70], None),
    "three": ([5, 67, 20], None),
    "four": ([9, 9, 9, 9], None),
    "short": ([1, 1, 2, 1], None),
    "empty_ranks": ([0, 7, 0, 6], None),
    "packed": ([10, 10, 10, 10], [0, 3, 27, 33, 40]),
    "packed_on_the_edges": ([6, 6, 6], [0, 0, 6, 6, 7, 12, 18, 18]),
    "packed_and_short": ([4, 1, 0, 5], [0, 3, 6, 10]),
    "packed_with_padding": ([3, 8, 8, 4], [4, 9, 15]),
}


def random_split(seed, size):
    source = random.Random(seed)
    lengths = [source.choice([0, 1, 2, 3, 7]) for _ in range(size - 1)] + [source.choice([2, 5])]
    source.shuffle(lengths)
    cuts = sorted(source.randint(0, sum(lengths)) for _ in range(source.randint(0, 3)))
    return lengths, [0, *cuts, sum(lengths)]


def shards(lengths):
    ends = [sum(lengths[:rank]) for rank in range(len(lengths) + 1)]
    return [slice(begin, end) for begin, end in pairwise(ends)]
