import pocket

from distrepro.cases import NotOffered
from distrepro.hunting.example import Hunt, Option

OPTIONS = {
    "ranks": Option(2, 3, chance=0.1),
    "mode": Option("whole", "split"),
    "bucket": Option(1, 2, 3, 4, 5, setting=True),
    "overlap": Option(False, True, setting=True),
    "clip": Option(False, True),
    "layout": Option("plain", "strided", "packed", "sparse"),
    "rows": Option(1, 2, 7, usual=[2]),
    "scale": Option(1, 10),
    "offset": Option(0, 5),  # read only with a scale
    "future": Option(False, True, chance=0.05),
    "dormant": Option(False, True),  # never read
}


def run(example):
    if example["future"]:
        raise NotOffered("this release has no future")
    scale = example["scale"]
    offset = example["offset"] if scale > 1 else 0
    rows = range(example["rows"])
    shares = [[scale * (rank + row) + offset for row in rows] for rank in range(example.world_size)]
    settings = {name: example[name] for name in ("mode", "bucket", "overlap", "clip", "layout")}
    got = pocket.mean(shares, example.rank, **settings)
    expected = sum(map(sum, shares)) / (len(rows) * example.world_size)
    assert got == expected, f"the mean is wrong: {got}, expected {expected}"


HUNT = Hunt(package="pocket", framework=None, options=OPTIONS, run=run, refusals="does not support")
