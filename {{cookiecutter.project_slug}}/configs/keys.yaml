# What the machinery should know about settings of your own. Most need no line here.
#   resume: free      may change when a run is continued; `grows` lets it only be raised
#   before: VALUE     stands for it in a run from before it existed
#   is_text: true     on the command line, 007 is not 7
#   is_fitted: true   settled in training, so eval.py and predict.py cannot change it
#   is_secret: true   it is never stored; false stores one that is named like a secret
#   must_be: count    or whole, several, positive, share, switch, text, list, or a list of choices
# utils/records/settings.py explains the rest.
data.target: {is_text: true, role: names the data}
data.separator: {is_text: true}
data.decimal: {is_text: true}
data.group: {is_text: true, is_fitted: true}
data.time: {is_text: true, is_fitted: true}
data.size: {is_fitted: true}
data.ignore: {is_fitted: true}
data.keep: {is_fitted: true}
data.categorical: {is_fitted: true}
data.revision: {is_text: true}
model.revision: {is_text: true}

with target_kind: # train.yaml's keys, whose rules hold only in a config that has this one
  epochs: {must_be: count, resume: grows}
  batch_size: {must_be: count}
  drop_last: {must_be: switch, before: false}
  clip_norm: {must_be: positive, or_null: true}
  precision: {must_be: [fp32, bf16, fp16], before: fp32}
  init_from: {must_be: run, or_null: true, role: first weights}
  freeze: {must_be: list, before: []}
  overfit: {must_be: switch, before: false}
  holdout.val: {must_be: share, is_fitted: true}
  holdout.test: {must_be: share, is_fitted: true}
  holdout.seed: {must_be: whole, is_fitted: true}
  holdout.folds: {must_be: several, or_null: true, is_fitted: true, is_optional: true}
  holdout.fold: {must_be: whole, or_null: true, is_fitted: true, is_optional: true, role: repeat}
  holdout.copies_together: {must_be: switch, before: false, is_fitted: true, is_optional: true}
  holdout.clean: {is_optional: true}
  eval_every: {must_be: count, or_null: true}
  patience: {must_be: count, or_null: true, resume: grows, role: early stop}
  workers: {must_be: whole, resume: free, before: 0}
  accumulate:
    {must_be: count, resume: free, changes_bits: true, before: 1, role: parts of a batch}
  parallel: {must_be: [ddp, fsdp], resume: free, changes_bits: true, before: ddp}
  compile: {resume: free, changes_bits: true, before: false}
  target_kind:
    is_optional: true
    mistakes: # parts of torch's errors that mean a wrong setting, and what to say in their place
      "missing 1 required positional argument: 'metrics'": this scheduler watches a score; see 'A schedule by epoch or by score' in docs/recipes.md
      "missing 1 required positional argument: 'closure'": this optimizer calls the model itself; see 'An optimizer with a closure' in docs/recipes.md
      "Expected more than 1 value per channel when training": BatchNorm got a single example; set drop_last=true, or a lower accumulate
