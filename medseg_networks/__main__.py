"""`python -m medseg_networks`, which is the `medseg` command."""

from medseg_networks.cli import main

if __name__ == "__main__":
    main()
