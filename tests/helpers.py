import io
import subprocess
import sys
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from scipy.spatial.transform import Rotation

from medseg_networks import MedsegError
from medseg_networks.bundle.presets.acdc import RLUNET_ACDC
from medseg_networks.bundle.spec import Recipe
from medseg_networks.cli import run_command
from medseg_networks.errors import find_cause
from medseg_networks.evaluation.dice import compute_dice

TINY = replace(
    RLUNET_ACDC,
    name="rlunet_phantoms",
    summary="The chambers of generated heart phantoms",
    spacing=2.5,
    context=(),
    min_piece=0.0,
    options={},
    roi_size=(64, 64),
    network_options={"width": 16, "depths": [1, 1, 1, 1], "window": 4, "stem": "conv"},
    recipe=Recipe(
        epochs=2, steps_per_epoch=2, batch_size=4, learning_rate=0.01, val_interval=1, rotation_degrees=180, mirror=True
    ),
    validation_patients=("phantom1",),
    test_patients=("phantom0",),
    metadata={},
)

ORIENTATIONS = [np.column_stack(pair) for pair in product(permutations(range(3)), product((1, -1), repeat=3))]


def make_oblique_affine(spacing=(1.4, 1.4, 10.0), degrees=(55, 25)):
    rotation = Rotation.from_euler("xy", degrees, degrees=True).as_matrix()
    return nib.affines.from_matvec(rotation * spacing, [12.0, -30.0, 7.0])


def make_volume(voxels, spacing=(10.0, 1.0, 1.0)):
    return MetaTensor(torch.as_tensor(voxels), affine=torch.diag(torch.tensor([*spacing, 1.0])))


def save_nifti(path, voxels, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(voxels, np.diag([1.5, 1.5, 8, 1]) if affine is None else affine).to_filename(path)
    return path


def read_voxels(path):
    return np.asanyarray(nib.load(path).dataobj)


def compute_mean_dice(mask, truth):
    return compute_dice(torch.tensor(np.array(mask)), torch.tensor(np.array(truth)), 4).mean()


def get_config_paths(bundle, names):
    return [str(bundle / "configs" / f"{name}.json") for name in names.split()]


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def parse_configs(bundle, names, **overrides):
    parser = ConfigParser()
    parser.read_config(get_config_paths(bundle, names))
    parser.update({"bundle_root": str(bundle), **overrides})
    return parser


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def run_cli(*arguments, cwd="."):
    """Run `medseg ARGUMENTS` in this process, and return its `returncode`, `stdout` and `stderr`."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with chdir(cwd), redirect_stdout(stdout), redirect_stderr(stderr):
        status = run_command([str(argument) for argument in arguments])
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


@contextmanager
def assert_user_error(pattern):
    """Expect a one-line `MedsegError`, raised directly or wrapped by MONAI."""
    with pytest.raises((MedsegError, RuntimeError)) as caught:
        yield
    cause = find_cause(caught.value, MedsegError)
    assert cause is not None, caught.value
    assert "\n" not in str(cause)
    with pytest.raises(MedsegError, match=pattern):
        raise cause


def randomize_parameters(module):
    """Perturb every gate, norm and running statistic, so that each term of the module affects its output."""
    with torch.no_grad():
        for name, value in module.state_dict().items():
            if name.endswith("running_var"):
                value.uniform_(0.5, 1.5)
            elif value.is_floating_point() and (value.ndim < 2 or name.endswith("position_bias")):
                value.add_(0.3 * torch.randn_like(value))
    return module.eval()
