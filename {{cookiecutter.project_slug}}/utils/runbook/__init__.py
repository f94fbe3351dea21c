"""The commands over stored runs. Only those that need a model import torch.

_commands    the command line of runs.py
_starting    start, with _script_job as its job
listing      list, with its _filters and tables
inspection   show, compare and diff
relaunch     resume and reproduce, with the verdict, or with _loopless for a script with no loop
forking      fork, whose folder branching makes
report       the HTML page, from charts, _report_data, _report_details and _report_trouble
_tidying     delete and prune, which ask _links who depends on a run
_labelling   tag and note
_exporting   export
doctor       checks this machine on a trial run
_installing  install
_updating    update
_scoring     eval.py, with its recheck of the recorded score
_predicting  predict.py
loading      load_run
script       what those three need from a run's script
"""
