"""The MONAI Label app that `medseg label` starts. Its one setting, `medseg`, is JSON with `bundles` and `options`."""

import json
from pathlib import Path
from typing import Any

from lib.inference import InferenceTask, SlideInferenceTask
from lib.training import TrainingTask
from monailabel.interfaces.app import MONAILabelApp
from monailabel.tasks.activelearning.first import First
from monailabel.utils.others.pathology import create_asap_annotations_xml, create_dsa_annotations_json

from medseg_networks import __version__
from medseg_networks.bundle.description import read_config
from medseg_networks.datasets.kinds import select_pipeline_kind

WRITERS = {"asap": create_asap_annotations_xml, "dsa": create_dsa_annotations_json}


def _is_slide_bundle(bundle: str) -> bool:
    return select_pipeline_kind(read_config(Path(bundle, "configs", "inference.json")).get("layout")).is_streamed


class App(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        settings = json.loads(conf["medseg"])
        self.bundles = settings["bundles"]
        self.options = settings["options"]
        super().__init__(app_dir, studies, conf, "medseg-networks", "RL-Unet and ConvWin-UNet", __version__)

    def init_infers(self) -> dict[str, InferenceTask]:
        task_classes = {
            name: SlideInferenceTask if _is_slide_bundle(path) else InferenceTask for name, path in self.bundles.items()
        }
        return {name: task_class(self.bundles[name], self.options) for name, task_class in task_classes.items()}

    def init_trainers(self) -> dict[str, TrainingTask]:
        return {
            name: TrainingTask(path, self.options) for name, path in self.bundles.items() if not _is_slide_bundle(path)
        }

    def init_strategies(self) -> dict[str, Any]:
        return {**super().init_strategies(), "first": First()}

    def infer_wsi(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        if not isinstance(task := self._infers.get(request["model"]), SlideInferenceTask):
            return super().infer_wsi(request, datastore)
        prediction = self.infer(request, datastore)["params"]
        model_info = {"name": request["model"], "model": request["model"], "description": task.description}
        result = {
            **model_info,
            **{key: prediction["annotation"][key] for key in ("location", "size")},
            "annotations": [prediction],
        }
        writer = WRITERS.get(request.get("output") or "")
        return {"file": writer(result)[0] if writer else None, "params": result}
