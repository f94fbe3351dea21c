"""A live run. `Run` is what your `train(cfg, run)` is given. Read run.py, then clock.py.

run        all that a script calls on `run`
clock      logs, saves and stops between two steps
loops      `run.steps` and `run.epochs`
loader     `run.loader`, for the steps inside an epoch
store      decides when a checkpoint is due, and lets a resume catch up
lifetime   the start and the end of an attempt
scores     rows and reports, and the best among them
journal    writes rows, text and images to the folder and the tracker
progress   the bar, its lines and the profiler
data_info  keeps what was fitted to the data
"""

from .run import Run

__all__ = ["Run"]
