"""The commands that work on generated data."""

from pathlib import Path

from medseg_networks.errors import MedsegError

TRAINING_COUNT = 10
TEST_COUNT = 3


def demo(*, output: str = "demo_output") -> None:
    """Train a small network on generated phantoms, segment an unseen one, and save an image of the result.

    Args:
        output: The directory for overlay.png.
    """
    from medseg_networks.demo import run_demo

    overlay_path = Path(output) / "overlay.png"
    scores = run_demo(overlay_path, TRAINING_COUNT)
    print("Dice on the unseen phantom: " + ", ".join(f"{name} {score:.3f}" for name, score in scores.items()))
    print(f"Overlay: {overlay_path}")


def generate_phantoms(directory: str) -> None:
    """Write a small labelled data set of synthetic cardiac MR volumes, for trying the other commands.

    Args:
        directory: A new or empty directory. It gets the subdirectories train and test.
    """
    from medseg_networks.demo.phantoms import write_phantoms

    root = Path(directory)
    if root.exists() and any(root.iterdir()):
        raise MedsegError(f"{root}: exists and is not empty; give another directory")
    write_phantoms(root / "train", TRAINING_COUNT)
    write_phantoms(root / "test", TEST_COUNT, first_seed=TRAINING_COUNT)
    print(f"wrote {TRAINING_COUNT} labelled phantoms to {root / 'train'} and {TEST_COUNT} to {root / 'test'}")
