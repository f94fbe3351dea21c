"""From a command line to a job. Nothing here imports torch.

entry          which script was started, and with which config
early          what it does at its first import
_inline        the settings that it declares in its code
_hash_seed     starts it again with a fixed PYTHONHASHSEED
_become        replaces this process with another command
_project_root  lets it import the project from a subfolder
_flags         a foreign script's command line as settings
_foreign       the data that such a script names
main           runs that script's Hydra function, with errors in plain words
overrides      quotes what a person types
config_source  reads the YAML files
config         checks the composed settings
surroundings   pins the settings that came from the environment
heap           makes the imports quicker
sweep          freezes a sweep, and ends it
_growing       lets a sweep take more values
halving        the sweeper that goes on with the best jobs only
replay         the command that runs a stored attempt again
spawn          starts several ranks on Windows
slurm          requeues a preempted job
_submitit      lets a sweep outlive a job that Slurm kills
restart        eval.py and predict.py, restarted from a run's snapshot
"""

from collections.abc import Callable

from . import early


def launch(main: Callable[[], object]) -> None:
    """Run a `hydra.main` function, with values quoted for it and its errors in plain words."""
    from .main import run_hydra  # late: runs.py need not wait for Hydra

    run_hydra(main)


if early.is_imported_by_the_script():
    early.start_early()
