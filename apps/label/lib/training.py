"""Fine-tuning a bundle on the labels that were submitted to MONAI Label."""

from typing import Any

from monailabel.interfaces.datastore import Datastore, DefaultLabelTag
from monailabel.tasks.train.bundle import BundleTrainTask

from medseg_networks.bundle.configs.syntax import escape_values
from medseg_networks.bundle.spec import FINE_TUNING_RATE
from medseg_networks.errors import MedsegError

EPOCHS = 10


class TrainingTask(BundleTrainTask):
    """Trains the bundle at `path`. `options` override those that its `train.json` defines."""

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        super().__init__(path, {}, enable_tracking=False)
        self._options = {name: value for name, value in options.items() if name in self.bundle_config}
        self._start_options: dict[str, Any] = {}

    def config(self) -> dict[str, Any]:
        return {**super().config(), "max_epochs": EPOCHS}

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> Any:
        return super().__call__({"max_epochs": EPOCHS, **request, "run_id": request.get("run_id") or "run"}, datastore)

    def _fetch_datalist(self, request: dict[str, Any], datastore: Datastore) -> list[dict[str, Any]]:
        """3D Slicer numbers the segments of a label by their index in its list, and sends their names along."""
        cases = []
        final = DefaultLabelTag.FINAL
        for image in datastore.get_labeled_images():
            case = {"image": datastore.get_image_uri(image), "label": datastore.get_label_uri(image, final)}
            names = {
                str(item["idx"]): item["name"] for item in datastore.get_label_info(image, final).get("label_info", ())
            }
            cases.append(case | ({"label_names": names} if names else {}))
        if not cases:
            raise MedsegError("no labels have been submitted, so there is nothing to train on")
        return escape_values(cases)

    def _load_checkpoint(self, model_pytorch: str, pretrained: bool, train_handlers: list[Any]) -> None:
        """The bundle's loader rejects weights that do not fit, where Label's would skip them."""
        rate = min(FINE_TUNING_RATE, float(self.bundle_config["learning_rate"]))
        self._start_options = {"start_from": escape_values(model_pytorch), "learning_rate": rate} if pretrained else {}

    def _update_overrides(self, overrides: dict[str, Any]) -> dict[str, Any]:
        if self.bundle_config.get("label_scheme") == "data":  # Clients know the labels by the bundle's numbers.
            overrides |= {"label_scheme": "auto", "label_schemes#data#files": ["*"]}
        overrides |= self._options | self._start_options
        return overrides
