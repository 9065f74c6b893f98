"""The report, its chart, and `stepkit plan`."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from swap_references import layered

from stepkit._cli import main
from stepkit.swap import Pool

TRACE = str(Path(__file__).parents[1] / "data" / "trace_v1.json")


def shapes(path):
    page = path.read_text()
    assert not re.search(r"<script|<link|src=|href=|url\(", page)
    chart = ElementTree.fromstring(re.search(r"<svg.*</svg>", page, re.S)[0])
    return lambda kind: chart.findall(f"*[@class='{kind}']")


def test_a_pools_report(tmp_path):
    pool = Pool("2MiB")
    arrays = [pool.put(np.zeros(1 << 17)) for _ in range(5)]
    with pool:
        for array in arrays:
            array.get()
    report = pool.report()
    figures = report.budget, report.peak_bytes, report.unswapped_peak_bytes, report.min_budget
    assert figures == (2 << 20, 2 << 20, 5 << 20, 1 << 20)
    assert (report.overshoot_bytes, report.moved_bytes, report.host_bytes) == (0, 2 << 20, 5 << 20)
    assert 0 < report.stall_ms < report.step_ms
    assert "2.00 MiB (5.00 MiB without the budget)" in str(report)
    report.save(tmp_path / "swap.html")
    find = shapes(tmp_path / "swap.html")
    assert all(find(kind) for kind in ("swapped", "unswapped", "budget", "out", "in", "stall"))
    with pytest.raises(ValueError, match=r"expected '\.html'"):
        report.save(tmp_path / "swap.png")


def test_an_empty_step_has_a_report(tmp_path):
    with Pool(0) as pool:
        pass
    pool.report().save(tmp_path / "swap.html")
    assert (pool.report().peak_bytes, shapes(tmp_path / "swap.html")("stall")) == (0, [])


def test_plan_prints_and_draws(tmp_path, capsys):
    assert (
        main(["plan", TRACE, "--budget", "7MB", "--bandwidth", "2", "-o", str(tmp_path / "plan.html")]) == 0
    )
    assert re.search(
        r"peak +6.68 MiB \(9.06 MiB without the budget\).*at 2 GB/s out", capsys.readouterr().out, re.S
    )
    find = shapes(tmp_path / "plan.html")
    # Heights are measured down from the top.
    swapped, unswapped = (
        min(map(float, re.findall(r"V([\d.]+)", find(kind)[0].get("d")))) for kind in ("swapped", "unswapped")
    )
    assert unswapped < swapped == float(find("budget")[0].get("y1"))


def test_the_chart_of_a_long_trace_stays_small(tmp_path):
    layered(10_000).save(tmp_path / "long.json")
    assert (
        main(["plan", str(tmp_path / "long.json"), "--budget", "9GB", "-o", str(tmp_path / "long.html")]) == 0
    )
    assert (tmp_path / "long.html").stat().st_size < 400_000


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ([TRACE, "--budget", "1MB"], "Raise the budget to at least 7000000 bytes"),
        ([TRACE, "--budget", "much"], "budget is 'much'"),
        (["absent.json", "--budget", "1GB"], "No such file"),
        ([__file__, "--budget", "1GB"], "is not JSON"),
        ([TRACE, "--budget", "1GB", "-o", "absent/plan.html"], "absent/plan.html"),
    ],
)
def test_plan_explains_a_fault_in_one_line(capsys, arguments, fault):
    assert main(["plan", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert fault in line
