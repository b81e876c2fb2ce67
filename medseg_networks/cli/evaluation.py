"""The command that scores masks."""

from pathlib import Path

from medseg_networks.cli.arguments import parse_flag, parse_names, parse_number


def evaluate(
    predictions: str,
    labels: str,
    *,
    output: str,
    bundle: str = "",
    protocol: str = "",
    tolerance: str = "",
    structures: str = "",
    label_map: str = "",
    prediction_map: str = "",
    label_scheme: str = "",
    overwrite: str = "False",
) -> None:
    """Score masks against labels by Dice, HD95 and surface Dice, in OUTPUT/metrics.json, metrics.csv and report.html.

    Structures are matched by name where the files name them. Slides get Dice, and the precision and recall of objects.

    Args:
        predictions: One mask, or a directory of masks from any tool.
        labels: One label, a directory with the labels, such as an official download, or a CSV or JSON list of cases.
        output: The directory for the results.
        bundle: The bundle whose structures and rules apply, or none. An official download is detected by its names.
        protocol: How absent structures count, which is standard, brats, or transunet for the Synapse papers' scores.
        tolerance: For surface Dice, in mm, or in pixels where files have no spacing. By default 2.
        structures: The structures to score, separated by commas. By default all that both sides have.
        label_map: The structures of the labels' values or names, such as 6=liver,milz=spleen, or a JSON file.
        prediction_map: The same for the predictions.
        label_scheme: Which of the bundle's numberings the labels have, if their names and values are ambiguous.
        overwrite: Write even if OUTPUT has another evaluation, which is then kept in OUTPUT/previous.
    """
    from medseg_networks.bundle.evaluate import evaluate_directories

    evaluate_directories(
        Path(predictions),
        Path(labels),
        Path(output),
        bundle,
        parse_flag("overwrite", overwrite),
        parse_names(structures),
        label_map,
        prediction_map,
        protocol=protocol or None,
        tolerance=parse_number("tolerance", tolerance),
        label_scheme=label_scheme or None,
    )
