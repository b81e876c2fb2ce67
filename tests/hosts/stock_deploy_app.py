"""stock_deploy_app.py BUNDLE SCAN MASK: runs a bundle in the Deploy SDK's own bundle operator."""

import sys

import nibabel as nib
import numpy as np
from monai.deploy.conditions import CountCondition
from monai.deploy.core import AppContext, Application, Image, IOType, Operator
from monai.deploy.operators.monai_bundle_inference_operator import IOMapping, MonaiBundleInferenceOperator

bundle, scan_path, mask_path = sys.argv[1:]
scan = nib.load(scan_path)


class Reader(Operator):
    def setup(self, spec):
        spec.output("image")

    def compute(self, op_input, op_output, context):
        geometry = {"affine": scan.affine, "original_affine": scan.affine, "spacing": np.array(scan.header.get_zooms())}
        op_output.emit(Image(np.array(scan.dataobj), geometry), "image")


class Writer(Operator):
    def setup(self, spec):
        spec.input("pred")

    def compute(self, op_input, op_output, context):
        nib.Nifti1Image(op_input.receive("pred").asnumpy().T, scan.affine).to_filename(mask_path)


class StockApp(Application):
    def compose(self):
        context = AppContext({"model": bundle})
        context.models = None
        operator = MonaiBundleInferenceOperator(
            self,
            app_context=context,
            input_mapping=[IOMapping("image", Image, IOType.IN_MEMORY)],
            output_mapping=[IOMapping("pred", Image, IOType.IN_MEMORY)],
            bundle_path=bundle,
            name="bundle",
        )
        self.add_flow(Reader(self, CountCondition(self, 1), name="reader"), operator, {("image", "image")})
        self.add_flow(operator, Writer(self, name="writer"), {("pred", "pred")})


StockApp().run()
