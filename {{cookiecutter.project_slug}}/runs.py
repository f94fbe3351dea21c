"""List, compare, continue and check runs: `python runs.py --help`."""

from utils.runbook._commands import main as main
from utils.runbook._commands import make_parser as make_parser
from utils.runbook.loading import load_run as load_run

if __name__ == "__main__":
    main()
