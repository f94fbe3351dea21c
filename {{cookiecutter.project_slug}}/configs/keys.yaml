# What the machinery should know about settings of your own. Most need no line here.
#   resume: free      may change when a run is continued; `grows` lets it only be raised
#   before: VALUE     stands for it in a run from before it existed
#   is_text: true     on the command line, 007 is not 7
#   is_fitted: true   settled in training, so eval.py and predict.py cannot change it
data.target: {is_text: true}
data.separator: {is_text: true}
data.decimal: {is_text: true}
data.group: {is_text: true, is_fitted: true}
data.time: {is_text: true, is_fitted: true}
data.size: {is_fitted: true}
data.ignore: {is_fitted: true}
data.categorical: {is_fitted: true}
model.revision: {is_text: true}
