"""The commands of runs.py, eval.py and predict.py. Only those that need a model import torch.

main is the command line of runs.py. These commands have a file of the same name: start, check,
compare, resume, fork, reproduce, tag (with note), export, doctor, install, update and predict.

listing     list, with its tables
show        show and diff
tidy        delete and prune, which ask dependants who needs a run
report/     the HTML page
evaluate    eval.py
load_run    a run's model for a notebook

script_job      runs a script for start
parsers         listens to that script's own parser
branching       makes the folder of a fork
verdict         compares two runs, for check and reproduce
file_verdict    compares the files that their scripts wrote
output_verdict  compares two runs of a script that has no loop of ours
trial           the small run that doctor kills and resumes
"""
