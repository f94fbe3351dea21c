"""Score a run's checkpoint with the run's own code and config: `python eval.py --help`."""

from utils.commands.evaluate import main

if __name__ == "__main__":
    main(read_data="readers.stored.read_data")
