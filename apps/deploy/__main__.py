"""python apps/deploy --input STUDY --output DIR --model BUNDLE"""

import logging
import sys

from app import segment_study
from monai.deploy.core import AppContext
from monai.deploy.core.arg_parser import parse_args

from medseg_networks.errors import MedsegError, find_cause

if __name__ == "__main__":
    # The SDK's start-up code would log these paths, and a study's directory is often named after its patient.
    arguments = parse_args(sys.argv)
    logging.basicConfig(level=arguments.log_level or logging.INFO, format="%(message)s", force=True)
    try:
        segment_study(AppContext({name: value for name, value in vars(arguments).items() if value}))
    except Exception as error:
        if cause := find_cause(error, MedsegError):
            sys.exit(f"medseg: {cause}")
        raise
