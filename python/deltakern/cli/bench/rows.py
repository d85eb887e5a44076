"""The benchmark's rows."""

import fnmatch
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from deltakern.cli.cases import (
    AttentionCase,
    Case,
    CentroidsCase,
    ConvCase,
    DeltaRuleCase,
    LayerCase,
    MixerCase,
    NormCase,
    ProjectionCase,
    Rule,
    SuperpositionCase,
    TopkCase,
)
from deltakern.cli.errors import UsageError

_UNCACHED_BYTES = 600 << 20

# B, H, T, N and E of Dragon Hatchling models.
_DRAGON_SHAPES = (
    (4, 8, 128, 24, 96),
    (6, 8, 512, 128, 512),
    (1, 4, 256, 16384, 256),
    (1, 1, 128, 65536, 256),
    (32, 4, 512, 8192, 256),
)


@dataclass(frozen=True)
class Row:
    """A named case."""

    name: str
    case: Case
    # Other suites run only on request. "scaling" and "uneven" compare us with ourselves.
    suite: str = "main"
    baseline: str | None = None  # The row that this one's time and workspace are divided by.
    copies: int | None = None  # Input sets to rotate over. None: what the device's method asks.
    shows_bandwidth: bool = False  # The report gives the share of the memory's that is reached.


def _prefill(
    rule: Rule, batch: int, length: int, heads: tuple[int, int], dtype: str, normalize: bool
) -> Row:
    prefix = "gdn_norm" if rule == "gdn" and normalize else rule
    return Row(
        f"{prefix}-{batch}x{length}-h{heads[0]}/{heads[1]}",
        DeltaRuleCase(rule, (length,) * batch, *heads, dtype, normalize=normalize),
    )


def _step(batch: int, dtype: str, copies: int | None = None) -> Row:
    case = DeltaRuleCase("gdn", (1,) * batch, 16, 32, dtype, resumes=True)
    return Row(f"step-{batch}-h16/32", case, copies=copies)


def _around_the_rule(length: int, dtype: str) -> Iterator[Row]:
    yield Row(f"conv-{length}-last", ConvCase(1, length, 8192, dtype))
    yield Row(f"conv-{length}-first", ConvCase(1, length, 8192, dtype, channel_last=False))
    yield Row(f"norm-{length}", NormCase(length, 32, dtype))


def _update(dtype: str, copies: int | None = None) -> Row:
    return Row("conv-update", ConvCase(1, 1, 8192, dtype, resumes=True), copies=copies)


def _mixer(
    length: int, batches: Sequence[int], dtype: str, copies: int | None = None
) -> Iterator[Row]:
    yield Row(f"mixer-1x{length}", MixerCase("gdn", (length,), 16, 32, dtype))
    for batch in batches:
        for kind, tokens, journal in (("step", 1, 0), ("journal", 1, 8), ("drafts", 4, 4)):
            case = MixerCase("gdn", (tokens,) * batch, 16, 32, dtype, journal=journal)
            yield Row(f"mixer-{kind}-{batch}", case, copies=copies)


def _streaming(name: str, case: Case) -> Row:
    """Decode reads each weight once, so it rotates over more of them than any cache holds."""
    return Row(name, case, copies=-(-_UNCACHED_BYTES // case.moved_bytes), shows_bandwidth=True)


def _projections(length: int, dtype: str, on_gpu: bool) -> Iterator[Row]:
    """Qwen3.5's sizes at widths 2560 and 4096. Only a GPU has a use for constant weights."""
    for constant in (False, True) if on_gpu else (False,):
        for rows, depth in ((4096, 2560), (2560, 4096), (4096, 4096), (8192, 2560), (8192, 4096)):
            case = ProjectionCase(1, rows, depth, dtype, constant_weights=constant)
            yield _streaming(f"gemv{'_constant' * constant}-{rows}x{depth}", case)
    for bits, weights in ((4, "4bit"), (0, "dense")):
        yield Row(f"gemm-{length}-{weights}", ProjectionCase(length, 8192, 4096, dtype, bits))
    step = MixerCase("gdn", (1,), 16, 32, dtype)
    yield _streaming("layer-step-4bit", LayerCase(step, 2560))
    yield _streaming("layer-step-dense", LayerCase(step, 2560, bits=0))


def _dragon(kind: str, shape: tuple[int, ...], dtype: str, suite: str = "main") -> Row:
    batch, heads, length, *sizes = shape
    case = AttentionCase("dragon", (length,) * batch, heads, dtype, sizes[0], sizes[1], trains=True)
    return Row(f"train_{kind}-{'x'.join(map(str, shape))}", case, suite)


def _linear_attention(batch: int, length: int, dtype: str) -> Iterator[Row]:
    gla = AttentionCase("gla", (length,) * batch, 32, dtype)
    rows = [Row(f"{c.form}-{batch}x{length}", c) for c in (gla, replace(gla, form="retention"))]
    yield from (rows[0], *_training(*rows))


def _block_index(batch: int, dtype: str) -> Iterator[Row]:
    yield Row("topk-65536", TopkCase(1, 65_536, dtype))
    yield Row("scaling-topk-1048576", TopkCase(1, 1_048_576, dtype), "scaling", "topk-65536")
    cases: dict[str, Case] = {
        f"centroids-{8 * batch}x65536": CentroidsCase(8 * batch, 65_536, dtype),
        f"superposition-{batch}x8192": SuperpositionCase(batch, 16, 8192, dtype),
    }
    rows = [Row(name, case, shows_bandwidth=True) for name, case in cases.items()]
    yield from (*rows, *_training(*rows))


def _training(*rows: Row) -> Iterator[Row]:
    for row in rows:
        yield replace(row, name=f"train_{row.name}", case=replace(row.case, trains=True))


def _scaling(rule: Rule, heads: tuple[int, int], dtype: str, trains: bool = False) -> Iterator[Row]:
    baseline = None
    for length in (1024, 10_240, 102_400) if trains else (10_240, 102_400, 1_024_000):
        name = f"scaling-{'train_' * trains}{rule}-{length}-h{heads[0]}/{heads[1]}"
        case = DeltaRuleCase(rule, (length,), *heads, dtype, normalize=rule != "gdn", trains=trains)
        yield Row(name, case, "scaling", baseline)
        baseline = name


def _uneven(rule: Rule, heads: tuple[int, int], dtype: str, mean: int) -> Iterator[Row]:
    """256 sequences of `mean` tokens; then one of them holds half of all the tokens."""
    short = (mean // 2,) * 255
    skewed = (*short[:100], 256 * mean - sum(short), *short[100:])
    even = f"even-{rule}"
    for name, lengths, baseline in ((even, (mean,) * 256, None), (f"un{even}", skewed, even)):
        case = DeltaRuleCase(rule, lengths, *heads, dtype, normalize=rule != "gdn", packed=True)
        yield Row(name, case, "uneven", baseline)


def _cuda_rows() -> Iterator[Row]:
    dtype = "bfloat16"
    shapes = [
        (1, 512, (16, 32)),
        (1, 2048, (16, 32)),
        (1, 8192, (16, 32)),
        (1, 32768, (16, 32)),
        (8, 4096, (16, 32)),
        (1, 32768, (2, 8)),
        (1, 8192, (16, 64)),
    ]
    for normalize in (False, True):
        for batch, length, heads in shapes:
            yield _prefill("gdn", batch, length, heads, dtype, normalize)
    yield _prefill("kda", 1, 8192, (32, 32), dtype, True)
    yield _prefill("kda", 8, 4096, (32, 32), dtype, True)
    yield _prefill("gdn2", 1, 8192, (32, 32), dtype, True)
    yield _step(1, dtype)
    yield _step(64, dtype)
    yield _update(dtype)
    yield from _around_the_rule(8192, dtype)
    yield from _mixer(8192, (1, 64), dtype)
    yield from _projections(2048, dtype, on_gpu=True)
    yield from _training(
        _prefill("gdn", 1, 8192, (16, 32), dtype, False),
        _prefill("gdn", 8, 4096, (16, 32), dtype, False),
        _prefill("gdn", 1, 32768, (2, 8), dtype, False),
        _prefill("kda", 1, 8192, (32, 32), dtype, True),
        _prefill("gdn2", 1, 8192, (32, 32), dtype, True),
        *_around_the_rule(8192, dtype),
    )
    yield from (_dragon("dragon", shape, dtype) for shape in _DRAGON_SHAPES)
    yield from (_dragon("dragon_fp32", shape, "float32") for shape in _DRAGON_SHAPES)
    yield from _linear_attention(1, 8192, dtype)
    yield from _linear_attention(8, 4096, dtype)
    yield Row("topk_fp32-65536", TopkCase(1, 65_536, "float32"))
    yield from _block_index(4, dtype)
    yield from _scaling("gdn", (16, 32), dtype)
    yield from _scaling("gdn", (16, 32), dtype, trains=True)
    yield from _scaling("kda", (8, 8), dtype)
    yield from _uneven("gdn", (16, 32), dtype, 256)
    yield from _uneven("kda", (32, 32), dtype, 256)


def _cpu_rows() -> Iterator[Row]:
    dtype = "float32"
    layers = 24  # Decode visits the states of a model's layers in turn.
    yield _prefill("gdn", 1, 2048, (16, 32), dtype, False)
    yield _prefill("kda", 1, 2048, (32, 32), dtype, False)
    yield _prefill("gdn2", 1, 2048, (32, 32), dtype, False)
    yield _step(1, dtype, layers)
    yield _update(dtype, layers)
    yield from _around_the_rule(2048, dtype)
    yield from _mixer(2048, (1,), dtype, layers)
    yield from _projections(256, dtype, on_gpu=False)
    yield from _training(
        _prefill("gdn", 1, 512, (16, 32), dtype, False),
        _prefill("kda", 1, 512, (32, 32), dtype, False),
        _prefill("gdn2", 1, 512, (32, 32), dtype, False),
        *_around_the_rule(512, dtype),
    )
    *lesser, largest = _DRAGON_SHAPES
    yield from (_dragon("dragon", shape, dtype) for shape in (*lesser, (1, *largest[1:])))
    yield _dragon("large_dragon", largest, dtype, "large")
    yield from _block_index(1, dtype)
    yield from _scaling("gdn", (1, 2), dtype)
    yield from _scaling("gdn", (1, 2), dtype, trains=True)
    yield from _uneven("gdn", (2, 4), dtype, 64)


def all_rows(device: str) -> list[Row]:
    """Every row of "cuda" or "cpu", opt-in ones included."""
    return list(_cuda_rows() if device == "cuda" else _cpu_rows())


def matching(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """The names that any pattern matches, whole or up to a "-". Each pattern must match one."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = {*fnmatch.filter(names, pattern), *fnmatch.filter(names, f"{pattern}-*")}
        if not found:
            kinds = dict.fromkeys(name.split("-")[0] for name in names)
            raise UsageError(f"no row matches '{pattern}'; names begin with {', '.join(kinds)}")
        chosen |= found
    return chosen


def select_rows(device: str, patterns: Sequence[str], suites: Sequence[str]) -> list[Row]:
    """The rows that match (without patterns, the main ones), their baselines, and `suites`."""
    rows = all_rows(device)
    chosen = matching([row.name for row in rows], patterns)
    chosen |= {r.name for r in rows if r.suite in suites or (r.suite == "main" and not patterns)}
    for row in reversed(rows):
        if row.name in chosen and row.baseline:
            chosen.add(row.baseline)
    return [row for row in rows if row.name in chosen]
