"""Draw the cross-validated accuracy over C and gamma, as search_heat_map.png. It needs Matplotlib."""

from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from svm_xp import SVCCV

search = SVCCV().fit(*load_digits(return_X_y=True))
results = search.cv_results_
Cs, gammas = (sorted(set(results[f"param_{name}"])) for name in ("C", "gamma"))
scores = results["mean_test_score"].reshape(len(Cs), len(gammas))

figure = Figure(figsize=(6.5, 5), layout="constrained")
axes = figure.subplots()
lowest = search.best_score_ - 0.08  # The colours go to the good cells.
image = axes.imshow(scores, origin="lower", aspect="auto", vmin=lowest)
for index, score in enumerate(scores.flat):
    row, column = divmod(index, len(gammas))
    colour = "black" if score > lowest + 0.04 else "white"
    weight = "bold" if index == search.best_index_ else "normal"
    axes.text(column, row, f"{score:.3f}", ha="center", va="center", color=colour, weight=weight)
axes.set_xticks(range(len(gammas)), [f"{gamma:.2g}" for gamma in gammas])
axes.set_yticks(range(len(Cs)), [f"{C:g}" for C in Cs])
axes.set(
    xlabel="gamma",
    ylabel="C",
    title="Digits: best at C={C:g}, gamma={gamma:.2g}".format(**search.best_params_),
)
figure.colorbar(image, label="mean accuracy on 5 folds", extend="min")
figure.savefig("search_heat_map.png", dpi=110)
