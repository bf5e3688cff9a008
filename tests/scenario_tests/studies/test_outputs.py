"""A study's figures, tables and page."""

import csv
import json
import shutil
import subprocess
from statistics import fmean

import pytest
from scipy import stats
from small_study import NASTY

import scenarios
from scenarios.reports.study_tables import as_latex


def test_figures_are_those_of_the_runs(finished):
    folder, (_, _, row) = finished
    runs = [scenarios.RunFolder(folder / "out" / "runs" / key) for key in row["runs"].values()]
    scores = [
        [json.loads((path / "result.json").read_text())["scores"]["psnr"] for path in run.attacks()]
        for run in runs
    ]
    means = list(map(fmean, scores))
    low, high = stats.ttest_1samp(means, 0).confidence_interval()
    assert row["figures"]["leakage"] == pytest.approx(
        {"mean": fmean(means), "ci95": (high - low) / 2}
    )
    assert row["figures"]["worst"] == max(map(max, scores))
    assert row["figures"]["accuracy"]["mean"] == fmean(run.rounds()[-1]["accuracy"] for run in runs)


def test_a_name_stays_text_in_every_output(finished):
    out = finished[0] / "out"
    with (out / "results.csv").open(encoding="utf-8") as file:
        assert [line["compressor"] for line in csv.DictReader(file)] == [
            "dense",
            *[f"'{NASTY}"] * 2,
        ]
    escaped = r"=1+\textless{}b\textgreater{}50\% \& \$x\_1\$ \textbackslash{}input\{y\}"
    assert escaped in (out / "table.tex").read_text(encoding="utf-8")
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;50% &amp;" in page
    assert "<b>50" not in page
    assert "<i>" not in page
    assert [file.read_bytes()[:4] for file in (out / "figures").iterdir()] == [b"%PDF"] * 2


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_table_compiles(finished, tmp_path):
    table = (finished[0] / "out" / "table.tex").read_text(encoding="utf-8")
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{start}\n{table}\\end{{document}}", encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True)
    assert (tmp_path / "paper.pdf").exists()


def test_greek_in_a_label_becomes_mathematics(finished):
    control, _, row = finished[1]
    labels = row["labels"] | {"defence": "ε≤8,\aΔ"}
    assert r"$\varepsilon$$\leq$8, $\Delta$" in as_latex([control, row | {"labels": labels}])
