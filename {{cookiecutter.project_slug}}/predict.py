"""Predict with a run's checkpoint, code and config: `python predict.py --help`."""

from functools import partial

from utils.runbook import _predicting
from utils.runbook._predicting import check_output as check_output

predictions = partial(_predicting.predictions, collator="readers.stored.collator")
main = partial(_predicting.main, predictions=predictions)

if __name__ == "__main__":
    main()
