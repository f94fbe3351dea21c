"""List, compare, continue and check runs: `python runs.py --help`."""

from utils.runbook._commands import main
from utils.runbook.loading import load_run as load_run  # for notebooks: from runs import load_run

if __name__ == "__main__":
    main()
