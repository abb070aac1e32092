"""What `fit` measured."""

from typing import TYPE_CHECKING

from ..._base.neighbours import optional

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS = {
    "loss": {"loss": "training", "val_loss": "validation"},
    "validation accuracy": {"val_accuracy": "validation"},
    "learning rate": {"learning_rate": "training"},
}


class History(dict[str, list[float]]):
    """One value an epoch under ``"loss"``, ``"learning_rate"`` and ``"skipped"``, a count of steps.

    Validation adds ``"val_loss"``, each metric and, for classification, ``"val_accuracy"``. An
    Optax optimiser's learning rate is NaN, unless it comes from ``optax.inject_hyperparams``.
    """

    def plot(self) -> "Figure":
        """Draw the curves. This needs matplotlib."""
        pyplot = optional("matplotlib.pyplot", "History.plot")
        panels = {title: curves for title, curves in _PANELS.items() if curves.keys() & self.keys()}
        figure, (row,) = pyplot.subplots(
            1, len(panels), figsize=(3.8 * len(panels), 3), squeeze=False, layout="constrained"
        )
        for axes, (title, curves) in zip(row, panels.items(), strict=True):
            for name in filter(self.__contains__, curves):
                color = "C0" if curves[name] == "training" else "C1"
                epochs = range(1, len(self[name]) + 1)
                axes.plot(epochs, self[name], ".-", color=color, label=curves[name])
            axes.set(title=title, xlabel="epoch")
            axes.xaxis.set_major_locator(pyplot.MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
            low, high = axes.dataLim.intervaly
            if low > 0 and high > 20 * low:
                axes.set_yscale("log")
        row[0].legend()
        return figure
