"""A live run. `Run` is what your `train(cfg, run)` is given. Read loop.py, then _clock.py.

loop         all that a script calls on `run`
_clock       the one clock: between steps it logs, saves and stops, at a _place
_loops       steps and epochs, with _loader inside an epoch
_lifetime    the start and the end of an attempt
_scoreboard  rows and reports, from step_meters, with the best among them
data_info    keeps what was fitted to the data
journal      writes rows, text and media to the folder and the tracker
progress     the bar and its lines; profiling traces a few steps
divergence   notices what is not finite

_store       what a checkpoint holds, when one is due, and how a resume catches up
tracked      the tracked objects, with plain for those that have no state_dict()
ranks        state that differs from one process to the next
saver        copies the state, so that a thread can write it
forks        puts a fork's settings in force

_audit       names what a resume would lose
_variables   finds what has changed in the script, through its _frames and by _marks
_witness     compares a resume's first step with the stopped attempt's

attempts     whether a start in a folder may go ahead; sameness, whether it is the same experiment
_reusing     finds a finished run that is equal to a job of a sweep
live_folder  the one owner of run.json
code_watch   holds what is imported against the snapshot
file_watch   tells the files that a run writes from its inputs
heartbeat    shows that a run is live, and how far it is
"""

from .loop import Run

__all__ = ["Run"]
