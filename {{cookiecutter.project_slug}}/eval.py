"""Score a run's checkpoint with the run's own code and config: `python eval.py --help`."""

from functools import partial

from utils.runbook import _scoring

score = partial(_scoring.score, read_data="readers.stored.read_data")
main = partial(_scoring.main, score=score)

if __name__ == "__main__":
    main()
