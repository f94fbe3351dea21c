"""From a command line to a process. Nothing here imports torch.

entry          which script was started, and what it does at its first import
main           runs that script's Hydra function, with errors in plain words
overrides      quotes what a person types
flags          turns the command line of a script without Hydra into settings
scripts        finds such a script or module, and runs it as Python would
config_source  finds the settings, in YAML files or in the script
config         checks the composed settings
sameness       tells whether a command continues the run in a folder
own_code       continues a run with its own code after an edit
sweep          freezes a sweep, and ends it
local          runs each job of a sweep as a process, on cards of its own
halving        the sweeper that goes on with the best jobs only
replay         builds the command that runs a stored attempt again
restart        starts eval.py or predict.py again, from a run's snapshot
slurm          requeues a preempted job
spawn          starts several ranks on Windows
heap           makes the imports and the steps quicker
_project_root  lets a script in a subfolder import the project; it is installed under that name
"""
