"""Finds the principal components of a table four times larger than its memory budget, with a stepkit Pool."""

import argparse
import resource
import time
from typing import Any

import numpy as np

from stepkit.swap import Pool, PoolArray

BLOCKS = 64
COLUMNS = 256
SPREADS = (8, 4, 2)


def make_table(pool: Pool, rows: int) -> list[PoolArray]:
    """Blocks of normal noise, with known spreads along three columns and a spread of 1 along the rest."""
    rng = np.random.default_rng(0)
    spreads = np.ones(COLUMNS, np.float32)
    spreads[: len(SPREADS)] = SPREADS
    return [pool.put(rng.standard_normal((rows, COLUMNS), np.float32) * spreads) for _ in range(BLOCKS)]


def times_covariance(pool: Pool, table: list[PoolArray], basis: Any) -> Any:
    total = 0 * basis
    with pool:  # one iteration: from the second on, blocks are fetched ahead of their use
        for block in table:
            with pool.use(read=[block]) as (rows,):
                total += rows.T @ (rows @ basis)
    return total / sum(block.shape[0] for block in table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=256, help="the budget, in MiB (default: 256)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs CuPy")
    parser.add_argument("--chart", metavar="HTML", help="draw the last iteration's memory")
    options = parser.parse_args()
    if options.mib < 1:
        parser.error(f"--mib is {options.mib}; expected at least 1")

    pool = Pool(f"{options.mib}MiB", options.device)
    xp = np if options.device == "cpu" else __import__("cupy")
    table = make_table(pool, rows=4 * (options.mib << 20) // (BLOCKS * COLUMNS * 4))
    print(f"{4 * options.mib} MiB of data within {options.mib} MiB; the true spreads are {SPREADS}")
    basis = xp.eye(COLUMNS, 16, dtype="float32") + xp.float32(0.1)
    for iteration in range(1, 7):
        start = time.perf_counter()
        basis, triangle = xp.linalg.qr(times_covariance(pool, table, basis))
        spreads = " ".join(f"{abs(x) ** 0.5:.2f}" for x in triangle.diagonal()[: len(SPREADS)].tolist())
        print(f"iteration {iteration}: spreads {spreads} in {time.perf_counter() - start:.2f} s")

    print(f"\n{pool.report()}")
    print(f"\nThe whole process peaked at {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB.")
    if options.chart:
        pool.report().save(options.chart)


if __name__ == "__main__":
    main()
