"""Tables and the chart from benchmark results: `python -m benchmarks.report RESULTS.json CHART.svg`."""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

from benchmarks.workloads import GROUPS, MAIN

PEERS = "sklearnex", "sklearn"


def ratio(row, measure):
    """The fastest peer's time over ours, or None if no peer finished."""
    times = [row[peer][measure] for peer in PEERS if row.get(peer)]
    return min(times) / row["svm_xp"][measure] if times else None


def _cell(row, library, measure, unit=1):
    if library in row and row[library] is None:
        return "timed out"
    return f"{float(f'{row[library][measure] * unit:.3g}'):g}" if row.get(library) else "-"


def _times(value):
    return "-" if value is None else f"{value:.1f}x"


def _table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]) if rows else ""


def _mean(results, measure):
    ratios = [value for row in results.values() if (value := ratio(row, measure))]
    return _times(geometric_mean(ratios) if ratios else None)


def fit_table(results):
    """Beside the fastest peer, which is named unless it is sklearnex."""

    def cells(name, row):
        peer = min((peer for peer in PEERS if row.get(peer)), key=lambda peer: row[peer]["fit"], default=None)
        both = [row[library] for library in ("svm_xp", peer) if library]
        return [
            name + " (generated data)" * row["generated"],
            _cell(row, "svm_xp", "fit"),
            _cell(row, peer, "fit") + " (sklearn)" * (peer == "sklearn"),
            *(_times(ratio(row, measure)) for measure in ("fit", "predict")),
            " / ".join(f"{own['score']:.4f}" for own in both),
            " / ".join("~" * own["gap_is_sampled"] + f"{own['gap']:.4f}" for own in both),
            " / ".join(f"{own['megabytes']:.0f}" for own in both),
        ]

    header = ["Workload", "svm_xp, s", "Peer, s", "`fit` ratio", "`predict` ratio", "Score", "True gap", "Peak MB"]
    mean = ["geometric mean", "", "", _mean(results, "fit"), _mean(results, "predict"), "", "", ""]
    return _table(header, [*(cells(*item) for item in results.items()), mean])


def predict_table(results):
    rows = [
        [
            name,
            *(_cell(row, library, "predict", 1e3) for library in ("svm_xp", *PEERS)),
            _times(ratio(row, "predict")),
        ]
        + [_cell(row, library, "predict_one", 1e3) for library in ("svm_xp", "sklearn")]
        for name, row in results.items()
    ]
    header = [
        "`predict`",
        "svm_xp, ms",
        "sklearnex, ms",
        "sklearn, ms",
        "Ratio",
        "One row, ms",
        "sklearn, ms",
    ]
    return _table(header, rows)


def efficiency_table(results):
    rows = [
        [
            name,
            str(row["svm_xp"]["n_support"]),
            _times(row["svm_xp"]["fit"] / own["floor"]),
            _times(own["one_thread"] / row["svm_xp"]["fit"]),
            f"{own['serial'] / own['one_thread']:.0%}",
        ]
        for name, row in results.items()
        if (own := row.get("efficiency"))
    ]
    return _table(["Workload", "Support vectors", "Time over the floor", "Gain from threads", "Serial share"], rows)


def draw_chart(results, cores, path):
    from matplotlib.figure import Figure

    names = [name for name in MAIN if name in results][::-1]
    figure = Figure(figsize=(8, 5.6), layout="constrained")
    axes = figure.subplots()
    styles = {
        "svm_xp": ("svm_xp", "o", "#1b7837"),
        "sklearnex": ("scikit-learn-intelex", "s", "#2166ac"),
        "sklearn": ("scikit-learn", "D", "#e08214"),
    }
    for library, (label, marker, colour) in styles.items():
        seconds = [(results[name].get(library) or {}).get("fit", float("nan")) for name in names]
        axes.plot(seconds, names, marker, color=colour, label=label)
    for place, name in enumerate(names):
        ours, gain = results[name]["svm_xp"]["fit"], ratio(results[name], "fit") or 1
        axes.plot([ours, ours * gain], [place, place], color="0.8", zorder=0)
        axes.text(ours * gain**0.5, place + 0.1, _times(gain), ha="center", va="bottom", fontsize=8)
    axes.set(xscale="log", xlabel=f"seconds to fit on {cores} cores (less is better)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    stored = json.loads(Path(sys.argv[1]).read_text())
    draw_chart(stored["workloads"], stored["machine"]["cores"], sys.argv[2])
    for group, members in GROUPS.items():
        if found := {name: stored["workloads"][name] for name in members if name in stored["workloads"]}:
            print(f"## {group}", fit_table(found), predict_table(found), efficiency_table(found), sep="\n\n")
