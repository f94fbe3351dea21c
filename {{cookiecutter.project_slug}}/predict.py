"""Predict with a run's checkpoint, code and config: `python predict.py --help`."""

from utils.commands.predict import main

if __name__ == "__main__":
    main(collator="readers.stored.collator")
