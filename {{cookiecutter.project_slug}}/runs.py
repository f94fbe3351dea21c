"""List, compare, continue and check runs: `python runs.py --help`."""

from utils.commands.load_run import load_run as load_run  # for notebooks: from runs import load_run
from utils.commands.main import main

if __name__ == "__main__":
    main()
