"""A live run. `loop.py` is the one to read; `Run` is what your `train(cfg, run)` is given.

loop         the core: steps, every, log, report, save_image and save_text
rounds       epochs and long validations on top of it, as train.py has them
tracked      the tracked objects, into and out of checkpoints
plain        dicts, lists, arrays and generators as such objects
ranks        state that differs from one process to the next
saver        copies the state, so that a thread can write it
forks        puts a fork's settings in force
best         the best validation, and the scores that go with it
step_meters  sums what is logged without waiting for the device
divergence   notices what is not finite
journal      rows, images and text: to the folder, the tracker and the screen
media        makes a PNG of a batch
code_watch   holds what is imported against the snapshot
file_watch   tells the files that a run writes from its inputs
progress     the bar and its lines; profiling traces a few steps
attempts     whether a start in a folder may go ahead; sameness, whether it is the same experiment
heartbeat    shows that a run is live where locks cannot
live_folder  the one owner of run.json
"""

from utils.run.loop import Run

__all__ = ["Run"]
