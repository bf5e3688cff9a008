"""A study's figures, tables and page."""

import csv
import json
import math
import shutil
import subprocess
from statistics import fmean

import pytest
from scipy import optimize, stats
from small_study import NASTY

import scenarios
from scenarios.reports.point_names import name_points
from scenarios.reports.study_csv import as_csv
from scenarios.reports.study_latex import as_latex
from scenarios.reports.study_tables import study_table
from scenarios.views.figures import new_axes
from scenarios.views.view import view_named


def test_figures_are_those_of_the_runs(finished):
    folder, (_, _, row) = finished
    runs = [scenarios.RunFolder(folder / "out" / "runs" / key) for key in row["runs"].values()]
    stored = [
        [json.loads((path / "result.json").read_text()) for path in run.attacks()] for run in runs
    ]
    scores = [[r["scores"]["psnr"] for r in own if "role" not in r["settings"]] for own in stored]
    assert all(len(own) == 12 for own in stored)  # Nothing leaked, so three attacks met each.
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


def test_the_table_names_the_attack_and_what_shows_each_leak(finished):
    table = (finished[0] / "out" / "table.tex").read_text(encoding="utf-8")
    for text in ("(closed-form", "0.1 s of wall time", "The batch size is 16", "& SSIM &"):
        assert text in table
    assert table.count(r"leaks\textsuperscript") == table.count("& leaks") > 0
    best = finished[1][0]["figures"]["worst"]
    assert f"8 of 8 messages that arrived. They gave 8 images, the best at {best:.1f} dB" in table


def test_a_leak_that_the_means_hide_is_explained():
    def image(psnr, ssim):
        return {"psnr": psnr, "ssim": ssim, "baseline_psnr": 13.2, "baseline_ssim": 0.1}

    said = view_named("images").evidence([{"images": [image(13.6, 0.62), image(14, 0.1)]}])
    assert said == "They gave 1 image, the best at 13.6 dB and SSIM 0.62 (baseline 13.2 and 0.10)."


def test_a_table_too_large_for_a_page_is_continued(finished):
    rows = [
        row | {"labels": row["labels"] | {"compressor": f"{at:02}" * 20, "defence": "none"}}
        for at, row in enumerate(finished[1] * 10)
    ]
    tables = as_latex(rows).split(r"\begin{tabular}")[1:]
    assert all(table.count(r"\\") <= 25 for table in tables)
    assert not any("& SSIM" in table and "& Verdict" in table for table in tables)
    assert sum("& SSIM" in table for table in tables) == 2


def test_names_of_points_that_coincide_do_not_cover_each_other():
    figure, axes = new_axes("x", "y")
    named = [(f"defence {at}", (1, 0.5)) for at in range(6)] + [("$", (0, 0))]
    axes.plot([0, 1], [0, 1])
    name_points(figure, axes, named)
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in axes.texts if text.get_text()]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 7


def test_greek_in_a_label_becomes_mathematics(finished):
    control, _, row = finished[1]
    labels = row["labels"] | {"defence": "ε≤8,\aΔ"}
    assert r"$\varepsilon$$\leq$8, $\Delta$" in as_latex([control, row | {"labels": labels}])


def test_local_and_central_epsilon_stand_apart(tmp_path):
    federation = {"model": "mlp", "clients": 2, "rounds": 1, "max_examples": 1}
    config = scenarios.StudyConfig(
        federation=federation | {"privacy": {"noise_multiplier": 4}, "capture": {"count": 1}},
        grid={"defence": [[{"name": "clip", "norm": 1}, {"name": "noise", "std": 4}]]},
        attack={"seconds": 0.1},
    )
    rows = scenarios.study(config, tmp_path)

    def gaussian(multiplier):
        """The exact epsilon of one Gaussian mechanism (Balle and Wang, 2018)."""

        def delta(eps):
            a, b = 1 / (2 * multiplier), eps * multiplier
            return stats.norm.cdf(a - b) - math.exp(eps) * stats.norm.cdf(-a - b)

        return pytest.approx(optimize.brentq(lambda eps: delta(eps) - 1e-5, 0, 20), rel=0.01)

    with (tmp_path / "results.csv").open(encoding="utf-8") as file:
        control, noised = csv.DictReader(file)
    assert float(control["central_epsilon"]) == float(noised["central_epsilon"]) == gaussian(4)
    assert (control["epsilon"], float(noised["epsilon"])) == ("", gaussian(2))
    table = study_table(rows)
    shown = dict(zip(table.header, table.rows[0], strict=True))
    assert (shown["Local epsilon"], shown["Central epsilon"]) == ("none", "0.94 (client)")
    for file in ("report.html", "table.tex"):
        text = (tmp_path / file).read_text(encoding="utf-8")
        assert "holds against the server" in text
        assert "nothing against the server" in text
    rows[0]["figures"]["epsilon_caveats"] = ["Canary clients cannot tell."]
    assert all("clients cannot tell" in write(rows) for write in (as_latex, as_csv))
