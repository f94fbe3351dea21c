"""From a command line to a job. Nothing here imports torch.

entry          which script was started, and with which config
main           runs that script's Hydra function, with errors in plain words
overrides      quotes what a person types
config_source  reads the YAML files
config         checks the composed settings
surroundings   pins the settings that came from the environment
heap           makes the imports quicker
sweep          freezes a sweep, and ends it
replay         the command that runs a stored attempt again
spawn          starts several ranks on Windows
slurm          requeues a preempted job
restart        eval.py and predict.py, restarted from a run's snapshot

An entry script imports this first, since its last lines act before the slow imports.
"""

from collections.abc import Callable

from utils.launch.entry import config_named_in, started_script


def launch(main: Callable[[], object]) -> None:
    """Run a `hydra.main` function, with values quoted for it and its errors in plain words."""
    from utils.launch.main import run_hydra  # late: runs.py need not wait for Hydra

    run_hydra(main)


if _config := config_named_in(started_script()):
    from utils.launch.main import start_early

    start_early(_config)
