"""The format of a run's folder. Nothing here imports torch.

record           run.json, config.yaml and notes.json
live_folder      the one writer of run.json
metrics_file     metrics.jsonl
checkpoint_file  a checkpoint, read without torch
logs             train.log and the screen
output           copies what a job prints into train.log
pictures         curves.png and memory.png
snapshot         source/, from the files that code_files picks
template_files   which files are as the template wrote them
inputs           the data that a run reads, and its fingerprints
written          which files in a run's folder the run wrote
own_files        a script's own files, as they were at each save
file_notes       notes each write of a script's, just before it happens
versions         copies of those files
workplace        the working folder of a sweep's job, a fork or a reproduction
provenance       packages, machine and git
redact           keeps secrets out of all of these

finding          runs by folder, by short name and as `latest`, and where a new one may lie
settings         what each setting may be
signature        what makes two runs the same experiment
changes          what differs today from what a run recorded
mending          puts back lost links and files
migrate          what earlier releases stored differently
curves           a run's scores over its steps, each a curve, from metrics.jsonl and these two:
event_files      what a script wrote for TensorBoard
printed_curves   what it printed, as printed_lines reads each line
score_names      what the name of a score says
summary          runs side by side
ranking          settings by their mean over seeds and folds
ranking_rows     a ranking as the rows of a table
"""
