"""A training run's curves, scaled for drawing."""

from pathlib import Path
from typing import Any

import numpy as np

from medseg_networks.io.tables import read_table

CURVES = "curves.csv"
CURVE_COLUMNS = ("epoch", "train_loss", "val_mean_dice")
TITLES = {"train_loss": "Training loss", "val_mean_dice": "Mean Dice on validation"}


def read_charts(directory: Path) -> list[dict[str, Any]]:
    """Read the curves of a training run.

    Args:
        directory: any directory. Only a run's has curves.

    Returns:
        For each curve its "title", its "points" scaled to the unit square, and the axis limits "epochs", "low", "high".
    """
    path = directory / CURVES
    rows = read_table(path, lambda header: header == list(CURVE_COLUMNS)) if path.is_file() else []
    charts = []
    for column, title in TITLES.items():
        values = np.array([(row["epoch"], row[column]) for row in rows if row[column]], float)
        if len(values):
            low = np.array([1, values[:, 1].min()])
            high = np.array([len(rows), values[:, 1].max()])
            points = ((values - low) / np.where(high > low, high - low, 1)).tolist()
            charts.append({"title": title, "points": points, "epochs": len(rows), "low": low[1], "high": high[1]})
    return charts
